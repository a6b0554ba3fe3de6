"""What one program of an engine does."""

from typing import Literal, NamedTuple

import numpy as np

from gradgate.oracle.spec.config import ModelConfig

Goal = Literal["states", "logits", "logprobs", "loss", "gradients", "update"]
Place = Literal["whole", "first", "later"]


class Job(NamedTuple):
    """A pass over a batch of this shape, or over a segment of one, as far as its `goal`.

    The head runs on `picked` rows, or on all if that is 0. For "states" it does not run: that
    pass only finds what a segment hands to the next. A pass of training takes dropout keys if
    the model has dropout, unless `drops` is false.
    """

    shape: tuple[int, int]
    goal: Goal
    accumulate: bool = False
    picked: int = 0
    place: Place = "whole"
    weighted: bool = False
    drops: bool = True

    @property
    def is_of_training(self) -> bool:
        return self.goal in ("states", "gradients", "update")


def recomputed_layers(config: ModelConfig, recompute: bool | int) -> int:
    """How many layers are recomputed. True stands for all of them."""
    is_flag = isinstance(recompute, bool | np.bool)
    return config.layer_count if is_flag and recompute else int(recompute)
