"""The interface of an objective, and the step that any objective can take."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

from gradgate.distributed.coordinator import Coordinator
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import Batch, Totals
from gradgate.oracle.spec.engine import StepReport
from gradgate.oracle.spec.optimizers import Optimizer

Upcoming = Callable[[], Sequence[Batch]]  # the next step's batches, which may be sent ahead


class Objective(ABC):
    """A loss of the targets' log-probabilities. The back ends know nothing of it.

    They need only compute the gradient of a weighted sum of log-probabilities.
    """

    @abstractmethod
    def loss_and_grads(
        self, logprobs: Sequence[Array], batches: Sequence[Batch]
    ) -> tuple[float, list[Array]]:
        """Each micro-batch's log-probabilities (B,T) -> a step's loss, and its gradient by each."""

    def step(
        self, model: Coordinator, batches: Sequence[Batch], optimizer: Optimizer, upcoming: Upcoming
    ) -> StepReport:
        """Take a step: one pass for the log-probabilities, then one with per-token weights."""
        loss, grads = self.loss_and_grads(model.logprobs(batches), batches)
        # An engine divides by the number of targets, and skips a step whose gradient is NaN.
        count = Totals.of(batches).trained if math.isfinite(loss) else math.nan
        weighted = [replace(x, weights=-count * d) for x, d in zip(batches, grads, strict=True)]
        return replace(model.step(weighted, optimizer, l2wrap=False), loss=loss)
