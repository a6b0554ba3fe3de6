"""A LoRA adapter's settings, and PEFT's names for its weights."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from gradgate.oracle.spec.errors import GradgateError, check_choice, check_positive, check_size

SavedModule = Literal["embedding", "head"]
SAVED_MODULES: tuple[SavedModule, ...] = get_args(SavedModule)


def adapter_names(module: str) -> tuple[str, str]:
    """PEFT's names for A and B of a module such as `model.layers.0.self_attn.q_proj`."""
    return f"base_model.model.{module}.lora_A.weight", f"base_model.model.{module}.lora_B.weight"


def token_rows_name(matrix: str) -> str:
    """PEFT's name for the embedding's or the head's trained rows. Despite it, not deltas."""
    return f"base_model.model.{matrix.removesuffix('.weight')}.token_adapter.trainable_tokens_delta"


@dataclass(frozen=True)
class Lora:
    """An adapter, with which each of the `targets` gains `scale` · x Aᵀ Bᵀ.

    In training, each target first drops a share `dropout` of x, with a mask of its own.

    The adapter also has its own row of the embedding, and of the head, for each of the `tokens`.
    The head's rows are trained at `token_lr_scale` times the learning rate. In place of rows, it
    may have the whole matrices of its `saved_modules`, which keep the model's names.
    """

    rank: int = 16
    alpha: float = 32.0
    targets: tuple[str, ...] = ("q", "k", "v", "o", "gate", "up", "down")
    rank_stabilized: bool = False
    tokens: tuple[int, ...] = ()
    token_lr_scale: float = 1.0
    dropout: float = 0.0
    saved_modules: tuple[SavedModule, ...] = ()

    def __post_init__(self) -> None:
        check_size("LoRA's rank", self.rank, least=1)
        check_positive("LoRA's alpha", self.alpha)
        if not 0 <= self.dropout < 1:
            raise GradgateError(f"LoRA's dropout must be from 0 to below 1, not {self.dropout}.")
        if not self.targets:
            raise GradgateError("LoRA needs at least one target.")
        check_positive("The token rows' lr_scale", self.token_lr_scale)
        for token in self.tokens:
            check_size("A trained token", token, least=0)
        if len(set(self.tokens)) < len(self.tokens):
            raise GradgateError("An adapter cannot have two rows for one token.")
        for role in self.saved_modules:
            check_choice("A module that is trained beside an adapter", role, SAVED_MODULES)
        if self.tokens and self.saved_modules:
            raise GradgateError("An adapter has token rows or whole matrices, not both.")

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rank_stabilized else self.rank)

    def check_fits(self, targets: tuple[str, ...], vocab_size: int) -> None:
        if (last := max(self.tokens, default=0)) >= vocab_size:
            raise GradgateError(
                f"The adapter has a row for token {last:,}, but the model only {vocab_size:,} "
                "tokens."
            )
        for target in self.targets:
            check_choice("A LoRA target", target, targets)
