"""What one program of an engine does."""

from typing import Literal, NamedTuple

import numpy as np

from gradgate.oracle.spec.config import ModelConfig

Goal = Literal["seams", "logits", "loss", "gradients", "update"]
Place = Literal["whole", "first", "later"]


class Job(NamedTuple):
    """For a batch of this shape, or a segment of one. Each goal includes those before it.

    The head runs on `picked` rows, or on all if that is 0. For "seams" it does not run.
    """

    shape: tuple[int, int]
    goal: Goal
    accumulate: bool = False
    picked: int = 0
    place: Place = "whole"


def layer_count(config: ModelConfig) -> int:
    """RWKV's layers are its blocks."""
    return len(config.layer_prefixes)


def recomputed_layers(config: ModelConfig, recompute: bool | int) -> int:
    """True stands for all of them."""
    is_flag = isinstance(recompute, bool | np.bool)
    return layer_count(config) if is_flag and recompute else int(recompute)
