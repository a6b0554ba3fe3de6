"""MoBA: attention to a query's own block and to the `top_k` best earlier ones.

Where blocks tie or nearly tie, any choice among them is right. A kernel does not hand its choice
over, so it is read from the output, and the oracle then uses it forwards and backwards.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, ClassVar

import numpy as np
from numpy.random import Generator

from gradgate.oracle.ops.attention import attention_forward, share_heads_forward
from gradgate.oracle.ops.moba import block_scores, select_blocks
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.check.dtypes import Dtype, roundoff
from gradgate.parity.check.limits import Limits
from gradgate.parity.check.op import HUGE, PLAIN, TINY, Case, Problem, Sizes, Table
from gradgate.parity.check.ops.attention import LOCAL, SHARP, CausalAttention
from gradgate.parity.check.sequence_op import ZERO_KEYS
from gradgate.parity.compare import bounds
from gradgate.parity.compare.metric import largest

TIED = "tied blocks"


@dataclass(frozen=True)
class Moba(CausalAttention):
    least: ClassVar = CausalAttention.least | {"chunk": 2, "top_k": 1}
    table: ClassVar[Table] = [
        ((3, 1, 4, 64, 4, 1), PLAIN),
        ((2, 7, 6, 16, 4, 2), PLAIN),
        ((2, 12, 3, 32, 4, 1), PLAIN),
        ((3, 15, 2, 64, 4, 2), PLAIN),
        ((2, 16, 4, 20, 4, 1), PLAIN),
        ((2, 17, 3, 128, 4, 3), PLAIN),
        ((3, 32, 1, 80, 8, 2), PLAIN),
        ((1, 33, 6, 16, 5, 3), PLAIN),
        ((1, 63, 4, 32, 16, 1), PLAIN),
        ((2, 64, 3, 128, 16, 2), PLAIN),
        ((3, 65, 2, 64, 16, 2), PLAIN),
        ((1, 127, 2, 80, 24, 3), PLAIN),
        ((2, 128, 1, 64, 32, 1), PLAIN),
        ((1, 129, 3, 32, 32, 2), PLAIN),
        ((1, 323, 2, 16, 64, 2), PLAIN),
        ((2, 40, 3, 64, 8, 2), HUGE),
        ((2, 48, 3, 32, 8, 1), TINY),
        ((2, 50, 2, 16, 8, 2), ZERO_KEYS),
        ((2, 24, 2, 32, 4, 1), TIED),
        ((1, 107, 2, 64, 16, 2), TIED),
        ((2, 139, 2, 64, 32, 2), SHARP),
        ((1, 257, 2, 32, 64, 1), LOCAL),
    ]
    real: ClassVar[Sizes] = [(2, 4096, 16, 128, 512, 2)]

    @property
    def signature(self) -> str:
        return f"fn(q, k, v, chunk, top_k{', positions' * self.documents}) -> y"

    def cases(self, limits: Limits) -> list[Case]:
        cases = super().cases(limits)
        if not any(_skips_blocks(case.sizes) for case in cases):
            raise GradgateError(
                "Within these limits every block is selected, which tests only dense attention; "
                "allow T above (top_k + 1) × chunk."
            )
        return cases

    def traits(self, sizes: Mapping[str, Array]) -> dict[str, Array]:
        return {
            "where some blocks are not selected": _skips_blocks(sizes),
            "where the last block is partial": sizes["T"] % sizes["chunk"] > 0,
        } | super().traits(sizes)

    def draw(self, case: Case, rng: Generator, dtype: Dtype) -> Problem:
        problem, chunk = super().draw(case, rng, dtype), case.sizes["chunk"]
        if case.values == TIED:  # three blocks in a row share their keys, but not their values
            k, positions = problem.inputs["k"], problem.oracle_only["positions"]
            source = np.arange(k.shape[1]) - positions // chunk % 3 * chunk
            k[:] = np.take_along_axis(k, source[..., None, None], axis=1)
        fixed: dict[str, Array | int] = {"chunk": chunk, "top_k": case.sizes["top_k"]}
        return replace(problem, fixed=fixed | problem.fixed)

    def adopt_choices(self, problem: Problem, got: Mapping[str, Array], dtype: Dtype) -> Problem:
        q, k, v = problem.inputs.values()
        k, v = (share_heads_forward(x, q.shape[2] // x.shape[2]) for x in (k, v))
        chunk, top_k = int(problem.fixed["chunk"]), int(problem.fixed["top_k"])
        positions, y = problem.oracle_only["positions"], got.get("y")
        scores = block_scores(q, k, positions, chunk)
        selected = select_blocks(scores, top_k)

        def miss(blocks: list[int], b: int, t: int, h: int, row: Array) -> float:
            start = t - positions[b, t]
            block = positions[b, start : t + 1] // chunk
            keys = start + np.flatnonzero(np.isin(block, [*blocks, block[-1]]))
            query, key, value = (x[None, b, :, h, None] for x in (q, k, v))
            wanted, _ = attention_forward(query[:, [t]], key[:, keys], value[:, keys], np.ones(1))
            return float(np.linalg.norm(row.astype(np.float64) - wanted.ravel()))

        if y is not None and y.shape == q.shape:
            for (b, t, h), choices in _near_ties(scores, top_k, dtype):
                misses = [miss(blocks, b, t, h, y[b, t, h]) for blocks in choices]
                selected[b, t, h] = choices[np.argmin(misses)]
        chosen = {"selected": selected, "chunk": chunk}
        return replace(problem, oracle_only=problem.oracle_only | chosen)

    def fit(self, case: Case, limits: Limits) -> Case:
        """Keep a row's number of blocks beyond `top_k`, by moving T or, failing that, `chunk`."""
        T, chunk, top_k = (case.sizes[size] for size in ("T", "chunk", "top_k"))
        if T > 1:
            blocks = T / chunk - top_k + limits.fit("top_k", top_k)
            T = max(round(blocks * limits.fit("chunk", chunk)), 1)
            if (longest := limits.fit("T", T)) < T:
                chunk = int(longest / blocks)
        return super().fit(replace(case, sizes=case.sizes | {"T": T, "chunk": chunk}), limits)

    def elements(self, sizes: Mapping[str, int]) -> int:
        scores = sizes["B"] * sizes["H"] * sizes["T"] ** 2 // sizes["chunk"]
        return max(super().elements(sizes), scores)


def _skips_blocks(sizes: Mapping[str, Any]) -> Any:
    return (sizes["top_k"] + 1) * sizes["chunk"] < sizes["T"]


def _near_ties(
    scores: Array, top_k: int, dtype: Dtype
) -> Iterator[tuple[tuple[int, ...], list[list[int]]]]:
    """Yield each query that has several right choices of blocks, with those choices.

    A choice is right if no block left out beats a chosen one by more than scoring in `dtype`
    could explain.
    """
    if scores.shape[-1] <= top_k + 1:
        return
    share = max(bounds.SELECTION, bounds.MARGIN * roundoff(dtype))
    slack = share * largest(scores[np.isfinite(scores)])
    ranked = -np.sort(-scores, axis=-1)
    last_in, first_out = ranked[..., top_k - 1], ranked[..., top_k]
    for query in map(tuple, np.argwhere(np.isfinite(first_out) & (last_in <= first_out + slack))):
        own = scores[query]
        sure = np.flatnonzero(own > first_out[query] + slack).tolist()
        close = set(np.flatnonzero(own >= last_in[query] - slack).tolist()) - set(sure)
        choices = [
            [*sure, *chosen]
            for chosen in combinations(sorted(close), top_k - len(sure))
            if own[list(close - set(chosen))].max() <= own[list(chosen)].min() + slack
        ]
        yield query, choices
