"""Cross-entropy with ignored targets."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.random import Generator

from gradgate.oracle.ops.cross_entropy import cross_entropy_backward, cross_entropy_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import IGNORED
from gradgate.oracle.spec.errors import check_choice
from gradgate.parity.check.dtypes import Dtype, huge
from gradgate.parity.check.op import PLAIN, TINY, Case, Op, Problem, Sizes, Table, summed_in_parts
from gradgate.parity.spec.rounding import Rounding, exact

SHARP, TIED, ONE_TARGET = "sharp logits", "tied logits", "one target"
HIGH, LOW = "logits near +120", "logits near -120"  # where exp leaves float32's range


@dataclass(frozen=True)
class CrossEntropy(Op):
    reduction: str = "none"

    signature = "fn(logits, targets) -> loss"
    least: ClassVar = {"T": 1, "V": 4}
    table: ClassVar[Table] = [
        ((1, 64), PLAIN),
        ((2, 5), PLAIN),
        ((5, 70001), PLAIN),
        ((6, 32768), PLAIN),
        ((7, 4099), PLAIN),
        ((15, 31), PLAIN),
        ((16, 32), PLAIN),
        ((17, 33), PLAIN),
        ((31, 1024), PLAIN),
        ((32, 1025), PLAIN),
        ((33, 16), PLAIN),
        ((63, 129), PLAIN),
        ((64, 63), PLAIN),
        ((65, 128), PLAIN),
        ((127, 65), PLAIN),
        ((128, 127), PLAIN),
        ((129, 256), PLAIN),
        ((1031, 48), PLAIN),
        ((18, 70), ONE_TARGET),
        ((19, 96), TINY),
        ((20, 300), SHARP),
        ((21, 64), TIED),
        ((22, 200), HIGH),
        ((23, 70), LOW),
    ]
    real: ClassVar[Sizes] = [(1024, 151936)]
    periods: ClassVar = {"T": ("token", 13)}

    def __post_init__(self) -> None:
        check_choice("reduction", self.reduction, ("none", "mean", "sum"))

    def axes(self, tensor: str) -> tuple[str, ...]:
        if tensor.endswith("logits"):
            return "token", "class"
        return () if tensor == "loss" and self.reduction != "none" else ("token",)

    def draw(self, case: Case, rng: Generator, dtype: Dtype) -> Problem:
        T, V = case.sizes.values()
        logits, rows = 2 * rng.standard_normal((T, V)), np.arange(T)
        # In a large vocabulary one logit hardly matters. These do, the first and last among them.
        peaks = np.where(rows % 3 == 2, rng.integers(V, size=T), (V - 1) * (1 - rows % 3))
        logits[rows, peaks] = np.log(V) + 2
        logits[0, 0] = -1  # its target; a confident hit would leave nothing to measure
        targets = rng.integers(V, size=T)
        targets[rng.random(T) < 0.3] = IGNORED
        targets[:4] = [0, V - 1, peaks[2 % T], IGNORED][:T]
        dloss = rng.uniform(0.5, 2, T) * rng.choice([-1, 1], T)
        if case.values == ONE_TARGET:
            targets[1:] = IGNORED
        elif case.values == TINY:
            logits, dloss = logits / huge(dtype), dloss / huge(dtype)
        elif case.values == SHARP:
            logits *= 16
        elif case.values == TIED:
            logits = np.minimum(np.round(logits), 2)
        elif case.values in (HIGH, LOW):
            logits += 120 if case.values == HIGH else -120
        upstream = dloss if self.reduction == "none" else np.asarray(dloss[0])
        tail = {"dlogits": (np.arange(V) != targets[:, None]) & (np.arange(V) != peaks[:, None])}
        return Problem({"logits": logits}, {"loss": upstream}, {"targets": targets}, small=tail)

    def oracle(self, problem: Problem, rounding: Rounding | None = None) -> dict[str, Array]:
        loss, dlogits = self._loss(problem.inputs["logits"], problem, rounding)
        return {"loss": loss, "dlogits": dlogits}

    def _loss(
        self, logits: Array, problem: Problem, rounding: Rounding | None
    ) -> tuple[Array, Array]:
        """Return the loss and dlogits.

        PyTorch stores the log-probabilities and a mean's count and weight. On the CPU it also
        stores the softmax's sum, its logarithm, and each level of the losses' sum. Liger stores
        the softmax's gradient before it knows the upstream one.
        """
        targets, dloss = np.asarray(problem.fixed["targets"]), problem.upstream["loss"]
        kept, stored = targets != IGNORED, rounding or exact
        copies = problem.copies.get("targets", 1)
        count = stored(np.sum(kept * copies, dtype=float)) if self.reduction == "mean" else 1
        if self.reduction != "none":
            dloss = stored(dloss / count) * copies
        if rounding:
            shifted = logits - logits.max(axis=-1, keepdims=True)
            lse = rounding(np.log(rounding(np.exp(shifted).sum(axis=-1, keepdims=True))))
            log_p, hit = rounding(shifted - lse), np.arange(logits.shape[-1]) == targets[:, None]
            losses = -(log_p * hit).sum(axis=-1)
            dlogits = rounding(np.exp(log_p) - hit) * (kept * dloss)[:, None]
        else:
            losses = cross_entropy_forward(logits, targets)
            dlogits = cross_entropy_backward(dloss, logits, targets)
        if self.reduction != "none":
            total, levels = np.asarray(np.sum(losses * copies)), len(targets).bit_length()
            losses = np.asarray(summed_in_parts(total, levels + 1, stored) / count)
        return losses, dlogits
