"""The interface through which the trainer drives any model on any back end."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass

from gradgate.oracle.spec.arrays import Array, Grads, Weights
from gradgate.oracle.spec.batch import Batch, Totals
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.decoder import Decoder
from gradgate.oracle.spec.optimizers import Optimizer, OptimizerState
from gradgate.oracle.spec.parameters import trainable_table

WEIGHT = "weight"  # what `Engine.read` takes in place of a moment's name


@dataclass(frozen=True)
class StepReport:
    """A step's result. `grad_norm` is from before clipping. Unless `applied`, nothing changed."""

    loss: float
    grad_norm: float
    applied: bool


@dataclass(frozen=True)
class RunShapes:
    """Every shape of batch that a run may train on, and that it may score."""

    trained: Set[tuple[int, int]]
    scored: Set[tuple[int, int]] = frozenset()
    ignores_targets: bool = True  # in what it trains on

    @property
    def largest(self) -> tuple[int, int]:
        return max(self.trained, key=math.prod)


class Engine(ABC):
    """One rank's model, with its weights and optimiser state. Results are copies, by name."""

    config: ModelConfig
    optimizer: type[Optimizer]

    @abstractmethod
    def logits(self, batch: Batch) -> Array:
        """The logits (B,T,V)."""

    @abstractmethod
    def target_logits(self, batch: Batch) -> Array:
        """The logits (targets,V) only where a target is not ignored, row after row."""

    @abstractmethod
    def logprobs(self, batch: Batch) -> Array:
        """Each target's log-probability (B,T), or 0 where it is ignored."""

    @abstractmethod
    def loss(self, batch: Batch) -> float:
        """The weighted cross-entropies, divided by the number of trained targets."""

    @abstractmethod
    def loss_and_grads(self, batch: Batch, l2wrap: bool = False) -> tuple[float, Grads]:
        """The loss, and the gradient of every trainable parameter."""

    @abstractmethod
    def step(
        self,
        batches: Sequence[Batch],
        optimizer: Optimizer,
        l2wrap: bool = False,
        totals: Totals | None = None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> StepReport:
        """Sum the gradients over the micro-batches and the ranks, clip, and update once.

        `totals` are those of all ranks' batches, and by default of these. The update is left out
        if no target is trained, or if the loss or a gradient is not finite. `meanwhile` is called
        once, where the host would otherwise wait.
        """

    @abstractmethod
    def read(self, kind: str, name: str) -> Array:
        """A trainable parameter's master WEIGHT or one of its moments, whole on the first rank."""

    @property
    @abstractmethod
    def updates(self) -> int:
        """How many steps have been applied."""

    @abstractmethod
    def restore(self, weights: Weights, state: OptimizerState) -> None:
        """Replace the trainable weights and the optimiser's state."""

    @abstractmethod
    def frozen_weights(self) -> dict[str, Array]:
        """The weights that are not trained, as the model computes with them: 4 bits are decoded."""

    @abstractmethod
    def decoder(self, slots: int) -> Decoder:
        """A new decoder for this many sequences at once, on the weights as they are updated."""

    def weights(self) -> dict[str, Array]:
        """The master weights of what is trainable."""
        return self._read_all(WEIGHT, trainable_table(self.config))

    def optimizer_state(self) -> OptimizerState:
        """The number of updates and the moments, which are all zero before the first."""
        holders = self.optimizer.holders(self.config).items()
        return OptimizerState(self.updates, {x: self._read_all(x, names) for x, names in holders})

    def _read_all(self, kind: str, names: Iterable[str]) -> dict[str, Array]:
        return {name: self.read(kind, name) for name in names}

    def _expect_own(self, optimizer: Optimizer) -> None:
        if type(optimizer) is not self.optimizer:
            raise TypeError(f"This engine steps with {self.optimizer.title}, not {optimizer}.")
