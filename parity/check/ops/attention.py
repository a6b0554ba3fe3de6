"""Causal softmax attention."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.random import Generator

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.check.dtypes import Dtype, huge
from gradgate.parity.check.limits import Limits
from gradgate.parity.check.op import HUGE, PLAIN, TINY, Case, Problem, Sizes, Table, summed_in_parts
from gradgate.parity.check.sequence_op import ZERO_KEYS, GroupedOp, draw_zeroed
from gradgate.parity.compare.sampling import HeadLayout
from gradgate.parity.ops.attention import (
    LONGEST_DENSE,
    attention_backward,
    attention_forward,
)
from gradgate.parity.spec.rounding import Rounding

SHARP, LOCAL = "sharp scores", "local attention"
HIGH, LOW = "scores near +120", "scores near -120"  # where exp leaves float32's range

# The window of each case in the table: on and beside the tiles' edges, and from 1 to beyond T.
WINDOWS = 4, 1, 4, 2, 16, 16, 5, 64, 32, 17, 31, 63, 64, 33, 64, 127, 65, 129
WINDOWS_OF_HARD_VALUES = 16, 20, 16, 32, 48, 50, 128
REAL_WINDOW = 1024  # as in Gemma 3

QUERY_TILE = 32


@dataclass(frozen=True)
class CausalAttention(GroupedOp):
    """What dense attention, windows and MoBA share."""

    table: ClassVar[Table] = [
        ((3, 1, 4, 64), PLAIN),
        ((3, 2, 6, 32), PLAIN),
        ((2, 7, 6, 16), PLAIN),
        ((2, 15, 3, 64), PLAIN),
        ((3, 16, 2, 32), PLAIN),
        ((2, 17, 4, 128), PLAIN),
        ((3, 31, 1, 20), PLAIN),
        ((1, 32, 6, 80), PLAIN),
        ((2, 33, 3, 16), PLAIN),
        ((1, 48, 4, 20), PLAIN),
        ((1, 63, 4, 32), PLAIN),
        ((2, 64, 3, 128), PLAIN),
        ((3, 65, 2, 64), PLAIN),
        ((1, 127, 2, 80), PLAIN),
        ((2, 128, 1, 64), PLAIN),
        ((1, 129, 3, 32), PLAIN),
        ((1, 256, 2, 16), PLAIN),
        ((1, 515, 1, 32), PLAIN),
        ((2, 40, 3, 64), HUGE),
        ((2, 48, 3, 32), TINY),
        ((2, 50, 2, 16), ZERO_KEYS),
        ((2, 70, 4, 32), HIGH),
        ((2, 80, 4, 64), LOW),
        ((2, 139, 2, 64), SHARP),
        ((1, 257, 2, 64), LOCAL),
    ]
    real: ClassVar[Sizes] = [(2, 4096, 16, 128)]
    real_group = 4  # as in Llama 3

    @property
    def signature(self) -> str:
        return f"fn(q, k, v{', positions' * self.documents}) -> y"

    def draw(self, case: Case, rng: Generator, dtype: Dtype) -> Problem:
        B, T, H, N = (case.sizes[size] for size in "BTHN")
        G, factor = case.sizes.get("G", H), huge(dtype)
        q, k, v, dy = (rng.standard_normal((B, T, heads, N)) for heads in (H, G, G, H))
        if case.values == SHARP:
            q *= 8
        elif case.values == LOCAL:  # so that the last keys' gradients are as large as the first's
            q += k.repeat(H // G, axis=2) * np.log(T) / N**0.5
        elif case.values in (HIGH, LOW):
            q[..., -1], k[..., -1] = 120 * N**0.5, 1 if case.values == HIGH else -1
        elif case.values == HUGE:
            q, k, v, dy = q / factor, k * factor, v * factor, dy * factor
        elif case.values == TINY:
            v, dy = v / factor, dy / factor
        elif case.values == ZERO_KEYS:
            k[:, draw_zeroed(rng, T)] = 0
        positions = self._positions(rng, B, T)
        return Problem(
            {"q": q, "k": k, "v": v},
            {"y": dy},
            {"positions": positions} if self.documents else {},
            zeros=("dq", "dk") if T == 1 else (),
            # With those scores one channel, by chance small, is all of a row of dk.
            by_row=case.values not in (HIGH, LOW),
            oracle_only={"positions": positions, "selected": None, "chunk": 0},
        )

    def oracle(self, problem: Problem, rounding: Rounding | None = None) -> dict[str, Array]:
        q, k, _ = problem.inputs.values()
        B, T, H, N = q.shape
        qkv = np.concatenate(list(problem.inputs.values()), axis=2).reshape(B * T, -1)
        heads = HeadLayout(N=N, group=H // k.shape[2])
        given: dict[str, Any] = {"qkv": qkv, "N": N, "group": heads.group, "rounding": rounding}
        given |= problem.oracle_only
        y = np.asarray(attention_forward(**given)["y"])
        dqkv = np.asarray(attention_backward(problem.upstream["y"], **given)["out"])
        dq, dk, dv = heads.heads_of(dqkv.reshape(B, T, -1))
        if rounding:  # PyTorch may store dk and dv after each query head and tile of later queries
            parts = heads.group * np.ceil(np.arange(T, 0, -1) / QUERY_TILE)[:, None, None]
            dk, dv = (summed_in_parts(x, parts, rounding) for x in (dk, dv))
        return {"y": y.reshape(q.shape), "dq": dq, "dk": dk, "dv": dv}

    def elements(self, sizes: Mapping[str, int]) -> int:
        B, T, H, N = (sizes[size] for size in "BTHN")
        return B * T * H * max(3 * N, T if T <= LONGEST_DENSE else 0)


@dataclass(frozen=True)
class Attention(CausalAttention):
    """With `window`, the cases have one more size: how many keys a query sees, its own included."""

    window: bool = False

    @property
    def least(self) -> dict[str, int]:  # type: ignore[override]
        return CausalAttention.least | ({"window": 1} if self.window else {})

    @property
    def table(self) -> Table:  # type: ignore[override]
        rows = zip(CausalAttention.table, WINDOWS + WINDOWS_OF_HARD_VALUES, strict=True)
        return [(sizes + (window,) * self.window, values) for (sizes, values), window in rows]

    @property
    def real(self) -> Sizes:  # type: ignore[override]
        return [sizes + (REAL_WINDOW,) * self.window for sizes in CausalAttention.real]

    @property
    def signature(self) -> str:
        return f"fn(q, k, v{', window' * self.window}{', positions' * self.documents}) -> y"

    def traits(self, sizes: Mapping[str, Array]) -> dict[str, Array]:
        own = {"where the window hides keys": sizes["window"] < sizes["T"]} if self.window else {}
        return own | super().traits(sizes)

    def cases(self, limits: Limits) -> list[Case]:
        cases = super().cases(limits)
        if self.window and all(case.sizes["window"] >= case.sizes["T"] for case in cases):
            raise GradgateError(
                "Within these limits the window hides no key, which tests only dense attention; "
                "allow T above the window."
            )
        return cases

    def draw(self, case: Case, rng: Generator, dtype: Dtype) -> Problem:
        problem = super().draw(case, rng, dtype)
        if not self.window:
            return problem
        window: dict[str, Array | int] = {"window": case.sizes["window"]}
        return replace(
            problem,
            fixed=window | problem.fixed,
            oracle_only=problem.oracle_only | window,
            zeros=("dq", "dk") if case.sizes["window"] == 1 else problem.zeros,
        )
