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
from gradgate.parity.check.op import HUGE, PLAIN, Case, Op, Problem
from gradgate.parity.spec.rounding import Rounding

NEAR_EPS, ZERO_ROWS, OFFSET = "variance near eps", "zero rows", "large mean"
ZERO_WEIGHTS = "zero weights"


@dataclass(frozen=True)
class RmsNorm(Op):
    eps: float = 1e-6

    signature = "fn(x, weight) -> y"
    least: ClassVar = {"B": 1, "T": 1, "C": 4}
    table: ClassVar = [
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

    def __post_init__(self) -> None:
        check_positive("eps", self.eps)

    def axes(self, tensor: str) -> tuple[str, ...]:
        return ("batch", "token", "channel") if tensor in ("y", "dx") else ("channel",)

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
        x, weight = problem.inputs.values()
        dx, dweight = rms_norm_backward(problem.upstream["y"], x, weight, self.eps)
        return {"y": rms_norm_forward(x, weight, self.eps), "dx": dx, "dweight": dweight}
