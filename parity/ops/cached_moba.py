"""Checks of MoBA's selection for decoding, and of attention over the selected blocks."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import cached_moba as gpu
from gradgate.gpu.ops.cached_attention import PAGE, cached_attention
from gradgate.gpu.ops.moba import HEAD_SIZES
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.compare import bounds
from gradgate.parity.ops.cached_attention import (
    CACHE,
    appended,
    cache_inputs,
    cached_tokens,
    draw_processors,
)
from gradgate.parity.ops.moba import judged_selection
from gradgate.parity.samples import HUGE, spread
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.decoding import DecodingSubject, Values, draw_stretches
from gradgate.parity.spec.reference import Expected, Versus, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, Uploads

AXIS_NAMES = {"means": ("page", "block", "head", "channel"), "out": ("tokens", "head", "choice")}


def _entries(pages: Array, last: Array, chunk: int) -> tuple[Array, Array]:
    """The index of the means of the blocks that end with these tokens."""
    return pages[last // PAGE], last % PAGE // chunk


@reference({})
def cached_moba_means(
    positions: Array, slots: Array, cache: Array, table: Array, means: Array, chunk: int
) -> Expected:
    means, ends = means.copy(), (slots >= 0) & ((positions + 1) % chunk == 0)
    for slot, last in zip(slots[ends], positions[ends], strict=True):
        keys = cached_tokens(cache, table[slot], last - np.arange(chunk))[:, : means.shape[2]]
        means[_entries(table[slot], last, chunk)] = keys.mean(axis=0)
    return {"means": Versus(means, bounds.GATE, scale=0 if means.any() else 1)}


@reference({})
def cached_moba_select(
    qkv: Array,
    positions: Array,
    slots: Array,
    table: Array,
    means: Array,
    chunk: int,
    written: Mapping[str, Array],
) -> Expected:
    q = qkv.reshape(len(qkv), 3, *means.shape[2:])[:, 0]
    scores = np.full((*q.shape[:2], positions.max() // chunk + 1), -np.inf)
    for row in np.flatnonzero(slots >= 0):
        lasts = np.arange(chunk - 1, positions.flat[row], chunk)
        own = means[_entries(table[slots.flat[row]], lasts, chunk)]
        scores[row, :, : len(lasts)] = (own * q[row]).sum(axis=-1).T
    judged = judged_selection(scores, written["out"])
    return {"out": judged._replace(scale=0 if judged.expected.any() else 1)}


class CachedMoba(DecodingSubject):
    def inputs(
        self,
        rng: Generator,
        values: Values,
        chunk: int,
        top_k: int,
        tied: bool = False,
        queries: float = 1,
        **sizes: Any,
    ) -> Inputs:
        """The means of earlier blocks are random. If they are `tied`, most of them are equal."""
        x = cache_inputs(rng, values, queries=queries, **sizes)
        pages, heads, _, N = x["cache"].shape
        shape = pages, gpu.means_per_page(chunk), heads // 2, N
        means = spread(rng, shape, chunk**-0.5 * max(1, 1 / queries))
        means[:, 1:] = means[0, 0] if tied else means[:, 1:]
        return {**x, "means": means, "chunk": chunk, "top_k": top_k}

    def strategy(self, draw: Draw) -> Inputs:
        own = draw.size(100, 16, PAGE), draw.choice((1, 2, 3, 5)), draw.one_in(4)
        stretches = draw_stretches(draw, draw.size(3), 300, own[0], PAGE)
        sizes: Inputs = {"stretches": stretches, "G": draw.size(2), "N": draw.choice(HEAD_SIZES)}
        return {**self.inputs(draw.rng, draw.values, *own, **sizes), **draw_processors(draw)}

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        own = {"means": make.rows(PAGE // 2, C // 64, 64), "chunk": 2, "top_k": 2}
        return [{**x, **own} for x in CACHE.examples(make, C)]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        qkv, where, paged, heads = appended(p, up, x)
        means, chunk = up.float32("means"), x["chunk"]
        gpu.cached_moba_means(p, where, paged, means, chunk)
        selected = gpu.cached_moba_select(p, qkv, where, paged.table, means, chunk, x["top_k"])
        cached_attention(p, qkv, where, paged, heads, 0, selected, chunk)


FAR_AND_NEAR = (1999, 2), (11, 2)  # over 256 blocks, and so few that the worst is chosen too
SUBJECTS = {"cached-moba": (MOBA := CachedMoba())}
CASES = [
    MOBA.case("cached-moba", chunk=5, top_k=3, stretches=((3, 8), (9, 0), (189, 2)), G=2),
    MOBA.case("cached-moba-tied", chunk=2, top_k=5, tied=True, stretches=((140, 2),)),
    MOBA.case("cached-moba-all-tied", chunk=2, top_k=36, tied=True, stretches=((70, 1),)),
    MOBA.case("cached-moba-long", chunk=70, top_k=1, stretches=((209, 2),), N=128),
    MOBA.case("cached-moba-huge-queries", chunk=4, top_k=3, queries=HUGE, stretches=FAR_AND_NEAR),
    MOBA.case("cached-moba-huge-keys", chunk=4, top_k=3, queries=1 / HUGE, stretches=FAR_AND_NEAR),
]

bug = partial(Bug.of, file="kernels/cached_moba.cu", case="cached-moba")
BUGS = [
    bug("cached-mean-one-key-short", Kind.MASK, "key <= last", "key < last",
        op="cached_moba_means"),
    bug("cached-ties-chosen-again", Kind.MASK, "block > previous", "block >= previous",
        op="cached_moba_select"),
]  # fmt: skip
