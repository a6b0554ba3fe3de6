"""Next-token prediction, for pre-training and supervised fine-tuning."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradgate.distributed.coordinator import Coordinator
from gradgate.objectives.base import Objective, Upcoming
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import IGNORED, Batch, Totals
from gradgate.oracle.spec.engine import StepReport
from gradgate.oracle.spec.optimizers import Optimizer


@dataclass(frozen=True)
class CrossEntropy(Objective):
    """The mean over a step's targets. `l2wrap` adds RWKV-LM's pull on the largest logit."""

    l2wrap: bool = False

    def loss_and_grads(
        self, logprobs: Sequence[Array], batches: Sequence[Batch]
    ) -> tuple[float, list[Array]]:
        share = -1 / max(Totals.of(batches).trained, 1)
        grads = [
            share * (x.targets != IGNORED if x.weights is None else x.weights) for x in batches
        ]
        return sum(float(np.vdot(*pair)) for pair in zip(grads, logprobs, strict=True)), grads

    def step(
        self, model: Coordinator, batches: Sequence[Batch], optimizer: Optimizer, upcoming: Upcoming
    ) -> StepReport:
        """Take a step in one pass, as the weights do not depend on the log-probabilities."""
        return model.step(batches, optimizer, self.l2wrap, upcoming)
