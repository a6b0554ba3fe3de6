"""RMSNorm over the last axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.random import Generator

from gradgate.oracle.ops.rms_norm import rms_norm_backward, rms_norm_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import check_positive
from gradgate.parity.check.dtypes import Dtype, huge, is_half
from gradgate.parity.check.op import HUGE, PLAIN, Case, Op, Problem, Sizes, Table
from gradgate.parity.spec.rounding import Rounding

NEAR_EPS, ZERO_ROWS, OFFSET = "variance near eps", "zero rows", "large mean"
ZERO_WEIGHTS = "zero weights"


@dataclass(frozen=True)
class RmsNorm(Op):
    eps: float = 1e-6

    signature = "fn(x, weight) -> y"
    least: ClassVar = {"B": 1, "T": 1, "C": 4}
    table: ClassVar[Table] = [
        ((1, 1, 64), PLAIN),
        ((3, 2, 7), PLAIN),
        ((2, 3, 4096), PLAIN),
        ((1, 5, 8200), PLAIN),
        ((2, 7, 1025), PLAIN),
        ((2, 15, 31), PLAIN),
        ((3, 16, 32), PLAIN),
        ((1, 17, 33), PLAIN),
        ((3, 31, 768), PLAIN),
        ((1, 32, 70), PLAIN),
        ((2, 33, 16), PLAIN),
        ((1, 63, 129), PLAIN),
        ((2, 64, 63), PLAIN),
        ((3, 65, 128), PLAIN),
        ((1, 127, 65), PLAIN),
        ((2, 128, 127), PLAIN),
        ((1, 129, 256), PLAIN),
        ((3, 701, 48), PLAIN),
        ((2, 19, 96), HUGE),
        ((2, 20, 70), NEAR_EPS),
        ((2, 21, 64), ZERO_ROWS),
        ((2, 22, 200), OFFSET),
        ((2, 23, 80), ZERO_WEIGHTS),
    ]
    real: ClassVar[Sizes] = [(2, 4096, 4096), (32, 4096, 128)]  # the second is a norm of each head
    periods: ClassVar = {"B": ("batch", 3), "T": ("token", 31)}
    centred: ClassVar = False

    def __post_init__(self) -> None:
        check_positive("eps", self.eps)

    def axes(self, tensor: str) -> tuple[str, ...]:
        return ("batch", "token", "channel") if tensor in ("x", "y", "dx") else ("channel",)

    def hint(self, failed: Sequence[Case]) -> str:
        only_eps = all(case.values in (NEAR_EPS, ZERO_ROWS) for case in failed)
        return f"Is its eps {self.eps}, and inside the square root?" if only_eps else ""

    def draw(self, case: Case, rng: Generator, dtype: Dtype) -> Problem:
        B, T, C = case.sizes.values()
        x, dy = rng.standard_normal((2, B, T, C))
        x = (x + rng.uniform(-1, 1, (B, T, 1))) * 2 ** rng.uniform(-1, 1, (B, T, 1))
        weight = rng.uniform(0.5, 1.5, C) * rng.choice([-1, 1, 1], C)
        # Wide rows make the projections in dx tiny, unless dy leans the way that they remove.
        dy += (x / x.std() * rng.uniform(-1, 1, (B, T, 1)) + rng.uniform(-1, 1, (B, T, 1))) / weight
        # float16 cannot hold the gradient of a row that is much smaller than this.
        small = max(self.eps**0.5, 1e-3 if dtype == np.float16 else 0)
        if case.values == HUGE:  # x² leaves float16's range
            x, dy = x * 32 * huge(dtype), dy * huge(dtype)
        elif case.values == NEAR_EPS:
            x *= small
        elif case.values == ZERO_ROWS and small == self.eps**0.5:
            x[:, 1::3] = 0
        elif case.values == OFFSET:
            x += 8 if is_half(dtype) else 300  # where a one-pass variance fails in float32
        elif case.values == ZERO_WEIGHTS:
            weight[1::3] = 0
        return Problem({"x": x, "weight": weight}, {"y": dy})

    def oracle(self, problem: Problem, rounding: Rounding | None = None) -> dict[str, Array]:
        if rounding:
            return self._rounded(problem, rounding)
        x, weight = problem.inputs.values()
        dx, dweight = rms_norm_backward(problem.upstream["y"], x, weight, self.eps)
        return {"y": rms_norm_forward(x, weight, self.eps), "dx": dx, "dweight": dweight}

    def _rounded(self, problem: Problem, rounding: Rounding) -> dict[str, Array]:
        """Round where Llama's eager code does, and the kernels that copy it.

        That is the normalised x, its gradient, and each product before it is added to anything.
        LayerNorm's backward may also read a mean and a deviation that were stored in the dtype.
        """
        x, weight, dy = problem.inputs["x"], problem.inputs["weight"], problem.upstream["y"]
        mean = self.centred * x.mean(axis=-1, keepdims=True)
        inverse = (((x - mean) ** 2).mean(axis=-1, keepdims=True) + self.eps) ** -0.5
        y = rounding((x - mean) * inverse) * weight
        if self.centred:
            y, mean, inverse = rounding(y), rounding(mean), rounding(inverse)
        unit, dunit = (x - mean) * inverse, rounding(dy * weight)
        shift = self.centred * dunit.mean(axis=-1, keepdims=True)
        dx = (dunit - shift - unit * (dunit * unit).mean(axis=-1, keepdims=True)) * inverse
        return {"y": y, "dx": dx, "dweight": rounding(dy * rounding(unit)).sum(axis=(0, 1))}
