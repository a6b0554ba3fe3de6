"""The protocol through which the trainer drives any model on any back end."""

import math
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Protocol

from gradgate.oracle.spec.arrays import Array, Grads, Weights
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.config import AdamW


@dataclass(frozen=True)
class StepReport:
    """`grad_norm` is measured before clipping. A step that was not `applied` changed nothing."""

    loss: float
    grad_norm: float
    applied: bool


@dataclass(frozen=True)
class OptimizerState:
    """AdamW's moments by parameter name, and the number of updates in them."""

    updates: int
    m: Weights
    v: Weights


@dataclass(frozen=True)
class RunShapes:
    """Every shape of batch that a run may train on, and that it may score."""

    trained: Set[tuple[int, int]]
    scored: Set[tuple[int, int]] = frozenset()
    ignores_targets: bool = True  # in what it trains on

    @property
    def largest(self) -> tuple[int, int]:
        return max(self.trained, key=math.prod)


class Decoder(Protocol):
    """One growing row of a transformer, whose keys and values are kept."""

    def feed(self, ids: Sequence[int]) -> Array:
        """Append at least one token -> the logits (V,) that follow the last."""


class Engine(Protocol):
    """A model with its weights and optimiser state. Results are copies, by checkpoint name."""

    def logits(self, batch: Batch) -> Array:
        """(B,T,V)."""

    def loss(self, batch: Batch) -> float:
        """Mean cross-entropy over the trained targets, or 0 if there are none."""

    def loss_and_grads(self, batch: Batch, l2wrap: bool = False) -> tuple[float, Grads]:
        """The loss and the gradient of every trainable parameter."""

    def step(self, batches: Sequence[Batch], adamw: AdamW, l2wrap: bool = False) -> StepReport:
        """Accumulate gradients over the micro-batches, clip, and update once.

        The loss is divided by the trained targets of all the batches. The update is left out
        if there are none, or if the loss or a gradient is not finite.
        """

    def weights(self) -> dict[str, Array]:
        """The master weights of what is trainable."""

    def frozen_weights(self) -> dict[str, Array]:
        """All the others, as the model computes with them: 4-bit ones are decoded."""

    def decoder(self, capacity: int) -> Decoder:
        """An empty row with room for this many tokens. Only transformers have one."""

    def optimizer_state(self) -> OptimizerState:
        """The moments, all zero before the first update."""

    def restore(self, weights: Weights, state: OptimizerState) -> None:
        """Replace the trainable weights and the optimiser state."""
