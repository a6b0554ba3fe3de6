"""Rotary position embedding, from given tables."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from numpy.random import Generator

from gradgate.oracle.ops.rope import rope_backward, rope_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.check.dtypes import Dtype, huge
from gradgate.parity.check.limits import Limits
from gradgate.parity.check.op import HUGE, PLAIN, TINY, Case, Op, Problem, Sizes, Table
from gradgate.parity.check.ops.attention import CausalAttention
from gradgate.parity.spec.rounding import Rounding

FAR, SCALED = "far positions", "scaled tables"

THETA = 10_000


@dataclass(frozen=True)
class Rope(Op):
    interleaved: bool = False

    signature = "fn(x, cos, sin) -> y"
    least: ClassVar = CausalAttention.least
    table: ClassVar[Table] = [
        *(row for row in CausalAttention.table if row[1] in (PLAIN, HUGE, TINY)),
        ((2, 50, 5, 64), FAR),
        ((2, 70, 3, 256), SCALED),
    ]
    real: ClassVar[Sizes] = [(2, 8192, 32, 128)]
    periods: ClassVar = {"B": ("batch", 2), "H": ("head", 2)}

    def axes(self, tensor: str) -> tuple[str, ...]:
        table = tensor in ("cos", "sin")
        return ("token", "pair") if table else ("batch", "token", "head", "channel")

    def fit(self, case: Case, limits: Limits) -> Case:
        case = super().fit(case, limits)
        N = case.sizes["N"]
        even = [n for n in (limits.fit("N", N + step) for step in (0, 1, -1)) if n % 2 == 0]
        if not even:
            raise GradgateError(f"rope needs an even N, but the limits lead to {N}.")
        return replace(case, sizes=case.sizes | {"N": even[0]})

    def draw(self, case: Case, rng: Generator, dtype: Dtype) -> Problem:
        """Positions start at an offset, or else the slow pairs would hardly turn."""
        _, T, _, N = shape = tuple(case.sizes.values())
        x, dy = rng.standard_normal((2, *shape))
        if case.values in (HUGE, TINY):
            factor = huge(dtype) if case.values == HUGE else 1 / huge(dtype)
            x, dy = x * factor, dy * factor
        positions = np.arange(T) + (10**6 if case.values == FAR else rng.integers(1, THETA))
        angles = positions[:, None] * THETA ** (-np.arange(0, N, 2) / N)
        gain = 1.25 if case.values == SCALED else 1  # as YaRN's are
        tables: dict[str, Array | int] = {
            "cos": gain * np.cos(angles),
            "sin": gain * np.sin(angles),
        }
        return Problem({"x": x}, {"y": dy}, tables)

    def oracle(self, problem: Problem, rounding: Rounding | None = None) -> dict[str, Array]:
        """Eager code stores both products before it adds them."""
        cos, sin = map(np.asarray, problem.fixed.values())
        N = 2 * cos.shape[-1]
        halves = np.r_[0:N:2, 1:N:2] if self.interleaved else np.arange(N)
        results, zero = {}, np.zeros_like(cos)
        for name, turn, given in (
            ("y", rope_forward, problem.inputs["x"][..., halves]),
            ("dx", rope_backward, problem.upstream["y"][..., halves]),
        ):
            turned = turn(given, cos, sin)
            if rounding:
                turned = rounding(turn(given, cos, zero)) + rounding(turn(given, zero, sin))
            results[name] = turned[..., np.argsort(halves)]
        return results
