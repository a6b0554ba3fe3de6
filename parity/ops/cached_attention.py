"""Checks of the paged key/value cache, and of attention over it."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.random import Generator
from numpy.typing import DTypeLike

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import cached_attention as gpu
from gradgate.gpu.ops.attention import HEAD_SIZES, Heads
from gradgate.gpu.ops.cached_attention import PAGE
from gradgate.gpu.ops.slots import Places
from gradgate.gpu.tensor import Tensor
from gradgate.oracle.ops import attention
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.compare import bounds
from gradgate.parity.compare.sampling import HeadLayout
from gradgate.parity.ops.attention import draw_window
from gradgate.parity.samples import HUGE, spread
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.decoding import (
    DecodingSubject,
    Stretch,
    Values,
    draw_stretches,
    example_places,
    page_table,
    places,
    real_rows,
    upload_places,
)
from gradgate.parity.spec.reference import Expected, Versus, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, Uploads

AXES = {"positions": "B _", "slots": "B _", "qkv": "BT _", "out": "BT _", "selected": "BT _ _"}
AXIS_NAMES = {"cache": ("page", "head", "place", "channel"), "*": ("tokens", "heads")}


def cached_tokens(cache: Array, pages: Array, tokens: Array) -> Array:
    """These tokens of the sequence that has the `pages` -> their keys, then values (T,2G,N)."""
    return cache[pages[tokens // PAGE], :, tokens % PAGE]


@reference({}, as_stored=True)
def cache_append(
    qkv: Array, positions: Array, slots: Array, cache: Array, table: Array
) -> Expected:
    appended, pages = cache.copy(), table[slots, positions // PAGE]
    kv = qkv.reshape(*slots.shape, -1, cache.shape[-1])[:, :, -cache.shape[1] :]
    kept = (slots >= 0) & (pages >= 0)
    appended[pages[kept], :, positions[kept] % PAGE] = kv[kept]
    return {"cache": Versus(appended, bounds.COPY)}


@reference(AXES, as_stored=True)
def cached_attention(
    qkv: Array,
    positions: Array,
    slots: Array,
    cache: Array,
    table: Array,
    N: int,
    group: int,
    window: int,
    selected: Array | None,
    chunk: int,
    dtype: DTypeLike = np.float64,
) -> Expected:
    q = HeadLayout(N=N, group=group).heads_of(qkv.reshape(*slots.shape, -1))[0].astype(dtype)
    y = np.zeros_like(q)
    for row, slot, count in real_rows(slots):
        own = positions[row, :count, None]
        keys = np.arange(max(own[0, 0] + 1 - window, 0) if window else 0, own[-1, 0] + 1)
        k, v = np.split(cached_tokens(cache, table[slot], keys)[None].astype(dtype), 2, axis=2)
        visible = attention.within_window(own - keys, window)
        if selected is not None:
            blocks = selected.reshape(*q.shape[:3], -1)[row, :count].transpose(2, 1, 0)[..., None]
            visible = visible & ((keys // chunk == own // chunk) | (keys // chunk == blocks).any(0))
        k, v = (attention.share_heads_forward(x, group) for x in (k, v))
        y[row, :count] = attention.attention_forward(q[None, row, :count], k, v, visible)[0][0]
    return {"out": y.reshape(len(qkv), -1)}


def cache_inputs(
    rng: Generator,
    values: Values,
    stretches: Sequence[Stretch],
    G: int = 1,
    N: int = 64,
    group: int = 1,
    window: int = 0,
    queries: float = 1,
    sinks: bool = False,
    low: bool = False,
    cancels: bool = False,
) -> Inputs:
    """The queries are times `queries` and the keys over it, so the scores stay as they are.

    With `sinks`, each sequence's first key has a far higher score than the others. With `low`,
    all scores are so low that their exponentials underflow. With `cancels`, the values are 1 and -1
    in turn and weigh almost alike, so y is small beside an error in the weights.
    """
    x = places(rng, stretches)
    table = page_table(rng, **x)
    qkv = spread(rng, (x["slots"].size, (group + 2) * G * N))
    cache = spread(rng, (table.max() + 1, 2 * G, PAGE, N))
    q, k, v = HeadLayout(1, N, group).heads_of(qkv)
    v[:], cache[:, G:] = values(*v.shape), values(*cache[:, G:].shape)
    if sinks:
        q[..., 0], cache[table[x["slots"][:, 0], 0], :G, 0, 0] = 7, HUGE * N**0.5
    if low:
        q[..., 0], k[..., 0], cache[:, :G, :, 0] = 8, -16 * N**0.5, -16 * N**0.5
    if cancels:
        v[:] = (-1) ** x["positions"].reshape(-1, 1, 1)
        cache[:, G:] = (-1) ** np.arange(PAGE)[:, None]
        q /= 8
    q *= queries
    k /= queries
    cache[:, :G] /= queries
    tensors = {"qkv": qkv, "cache": cache, "table": table}
    return {**x, **tensors, **Heads(N, group)._asdict(), "window": window}


def draw_processors(draw: Draw) -> dict[str, int]:
    """They decide among how many warps a query's keys are split."""
    return {"processors": draw.choice((2, 7, 132))}


def appended(p: Program, up: Uploads, x: Inputs) -> tuple[Tensor, Places, gpu.Paged, Heads]:
    """Records `cache_append`, and returns its arguments."""
    slots, width = x["table"].shape
    paged = gpu.Paged(up.real("cache"), up.indices("table", len(x["cache"]), least=gpu.NO_PAGE))
    own = up.real("qkv"), upload_places(up, slots, width * PAGE), paged, Heads(x["N"], x["group"])
    gpu.cache_append(p, *own)
    return own


class CachedAttention(DecodingSubject):
    inputs = staticmethod(cache_inputs)

    def strategy(self, draw: Draw) -> Inputs:
        stretches = draw_stretches(draw, draw.size(3), 300, 16, PAGE)
        sizes = draw.size(2), draw.choice(HEAD_SIZES), draw.choice((1, 2, 3, 8, 9))
        x = cache_inputs(draw.rng, draw.values, stretches, *sizes, draw_window(draw, 300, PAGE))
        return {**x, **draw_processors(draw)}

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        x = {"qkv": make.rows(3 * C), "cache": make.rows(2 * C // 64, PAGE, 64)}
        own = {"table": make.last_tokens[:, None], "window": 0}
        return [{**x, **own, **example_places(make), **Heads()._asdict()}]

    def upgraded(self, x: Inputs) -> Inputs:
        """A case without a table has one sequence, whose cache (capacity,2GN) is not in pages."""
        if "table" in x:
            return x
        flat = np.pad(x["cache"], ((0, -len(x["cache"]) % PAGE), (0, 0)))
        cache = flat.reshape(len(flat) // PAGE, PAGE, -1, x["N"]).swapaxes(1, 2)
        own = {"table": np.arange(len(cache))[None], "slots": np.zeros_like(x["positions"])}
        return {"window": 0, **x, **own, "cache": cache}

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        gpu.cached_attention(p, *appended(p, up, x), x["window"])


SUBJECTS = {"cached-attention": (CACHE := CachedAttention())}
CASES = [
    CACHE.case("cache", stretches=((0, 2), (126, 3), (9, 0), (47, 1)), G=2, group=3),
    CACHE.case("cache-split", processors=132, stretches=((1100, 1),), G=5, N=128),
    CACHE.case("cache-unsplit", processors=1, stretches=((30, 25), (0, 3), (64, 1)), N=32, group=9),
    CACHE.case("cache-sinks", HUGE, stretches=((300, 2),), N=128, group=4, sinks=True),
    CACHE.case("cache-low-scores", stretches=((20, 2),), low=True),
    CACHE.case("cache-cancels", stretches=((15, 1),), group=8, cancels=True),
    CACHE.case("cache-far", HUGE, stretches=((2**16 - 1, 2),), N=16),
    CACHE.case("cache-huge-queries", stretches=((70, 2),), queries=HUGE),
    CACHE.case("cache-huge-keys", stretches=((70, 2),), queries=1 / HUGE),
    CACHE.case("cache-window", stretches=((68, 4),), window=70, sinks=True),  # which leave it
    CACHE.case("cache-96", stretches=((70, 2),), N=96, group=8),
    CACHE.case("cache-256", stretches=((20, 2),), G=2, N=256, window=9),
    CACHE.case("cache-512", stretches=((20, 2),), N=512, group=2),
]

bug = partial(Bug.of, file="kernels/cached_attention.cu", case="cache", op="cached_attention")
BUGS = [
    bug("cache-values-not-kept", Kind.SHORT, "c < 2 * G * N", "c < G * N", op="cache_append"),
    bug("cached-total-not-rescaled", Kind.TERM, "own[i][1] * share", "own[i][1]"),
    bug("cached-window-one-key-more", Kind.MASK, "% chunk, window)", "% chunk, window + 1)",
        case="cache-window"),
    bug("cached-weights-rounded", Kind.NUMERICS, "+ run_of(own.sums[s], 1)", "",
        case="cache-cancels"),
    bug("first-page-only", Kind.INDEX, "own[position / PAGE]", "own[0]", file="kernels/pages.cuh",
        op="cache_append"),
]  # fmt: skip
