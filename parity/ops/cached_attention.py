"""Checks of the key/value cache, and of attention over it."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import cached_attention as gpu
from gradgate.gpu.ops.attention import HEAD_SIZES, RWKV_HEADS, Heads
from gradgate.gpu.tensor import INT32, Tensor
from gradgate.oracle.ops import attention
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.compare.sampling import HeadLayout
from gradgate.parity.ops.attention import add_sinks, draw_window, split_qkv
from gradgate.parity.samples import HUGE, spread
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.reference import Expected, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Far, Inputs, LastRow, Maker, OpSubject, Uploads

AXIS_NAMES = {"cache": ("token", "key|value"), "*": ("tokens", "heads")}


@reference({})
def cache_append(qkv: Array, positions: Array, cache: Array) -> Expected:
    appended = cache.copy()
    appended[positions[0]] = qkv[:, -cache.shape[1] :]
    return {"cache": appended}


@reference({})
def cached_attention(
    qkv: Array, positions: Array, cache: Array, N: int, group: int, window: int = 0
) -> Expected:
    q, _, _ = split_qkv(qkv, positions, N, group)
    kept = np.split(cache.reshape(1, len(cache), -1, N), 2, axis=2)
    k, v = (attention.share_heads_forward(x, group) for x in kept)
    behind = positions.T - np.arange(len(cache))
    y, _ = attention.attention_forward(q, k, v, (behind >= 0) & (behind < (window or len(cache))))
    return {"out": y.reshape(len(qkv), -1)}


@dataclass(frozen=True)
class CacheCase(OpCase):
    """T new tokens after `kept` others, of which the first is an attention sink.

    The queries are times `queries` and the keys over it, which leaves the scores as they are.
    """

    kept: int = 0
    window: int = 0
    queries: float = 1
    heads: Heads = RWKV_HEADS

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        (N, group), tokens = self.heads, np.arange(self.kept + self.T)[None]
        rows = spread(rng, (*tokens.shape, (self.H + 2 * self.H // group) * N))
        q, k, v = HeadLayout(1, N, group).heads_of(rows)
        v *= self.magnitude
        add_sinks(q, k, v, tokens == 0)
        q *= self.queries
        k /= self.queries
        qkv = self.upload(p, rows[0, self.kept :])
        cache = p.runtime.tensor(rows[0, :, self.H * N :] * (self.kept > tokens.T), p.real)
        positions = p.runtime.tensor(tokens[:, self.kept :], INT32)
        gpu.cache_append(p, qkv, positions, cache, self.heads)
        gpu.cached_attention(p, qkv, positions, cache, self.heads, self.window)


class CachedAttention(OpSubject):
    far = Far(B=2**12 - 2**5, T=1, C=2**20)  # few keys, since a block visits all of them

    def strategy(self, draw: Draw) -> Inputs:
        N, group, G = draw.choice(HEAD_SIZES), draw.choice((1, 2, 3)), draw.size(2)
        rows, kept = draw.size(3), draw.size(400, 256 * 8 // N) - 1
        return {
            "positions": np.arange(kept, kept + rows, dtype=np.int32)[None],
            "qkv": draw.values(rows, G * (group + 2) * N),
            "cache": draw.values(kept + rows + draw.size(3) - 1, 2 * G * N),
            "N": N,
            "group": group,
            "window": draw_window(draw, kept + rows, 256 * 8 // N),
        }

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        x = {"qkv": make.rows(3 * C), "cache": make.fixed(make.T, 2 * C), "appended": True}
        return [x | Heads()._asdict()]

    def far_examples(self, make: Maker, C: int) -> list[Inputs]:
        """The cache grows too. A query equals its own key, and is so long that no other counts."""
        key = make.rows(C, low=-8, high=8)
        qkv = np.hstack([key, key, make.rows(C)]).view(LastRow)
        x = {"qkv": qkv, "cache": make.rows(2 * C), "positions": make.last_tokens}
        return [x | Heads()._asdict()]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        positions = up.indices("positions", len(x["cache"])).reshape(1, -1)
        qkv, cache, heads = up.real("qkv"), up.real("cache"), Heads(x["N"], x["group"])
        if not x.get("appended"):
            gpu.cache_append(p, qkv, positions, cache, heads)
        gpu.cached_attention(p, qkv, positions, cache, heads, x.get("window", 0))


CASES = [
    CacheCase("cache-sinks", B=1, T=3, H=4, kept=300, heads=Heads(128, 2), magnitude=HUGE),
    CacheCase("cache-far", B=1, T=2, kept=2**16 - 1, heads=Heads(16), magnitude=HUGE),
    CacheCase("cache-huge-queries", B=1, T=3, H=2, kept=70, queries=HUGE),
    CacheCase("cache-huge-keys", B=1, T=3, H=2, kept=70, queries=1 / HUGE),
    CacheCase("cache-window", B=1, T=4, H=2, kept=68, window=70),  # the sink leaves the window
    CacheCase("cache-96", B=1, T=2, H=2, kept=70, heads=Heads(96, 2)),
    CacheCase("cache-256", B=1, T=2, H=2, kept=20, heads=Heads(256), window=9),
    CacheCase("cache-512", B=1, T=2, H=2, kept=20, heads=Heads(512, 2)),
]
SUBJECTS = {"cached-attention": CachedAttention()}

bug = partial(Bug.of, file="kernels/cached_attention.cu", case="qwen3-cached",
              op="cached_attention")  # fmt: skip
BUGS = [
    bug("cache-one-turn", Kind.SHORT, "c += RUN * blockDim.x", "c += 2 * G * N", case="rows-wide",
        op="cache_append"),
    bug("cached-total-not-rescaled", Kind.TERM, "= total * share;", "= total;",
        check="cached_attention.out"),
    bug("cached-window-one-key-more", Kind.MASK, "last, window)", "last, window + 1)",
        after="own_keys(last,", case="cache-window"),
    bug("cached-barrier", Kind.BARRIER, "__syncthreads();", ""),
]  # fmt: skip
