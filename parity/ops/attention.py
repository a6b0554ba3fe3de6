"""Checks of attention, dense, in a sliding window, or over the blocks that MoBA selected."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import attention as gpu
from gradgate.gpu.ops.attention import HEAD_SIZES, RWKV_HEADS, SLICE, STAGE_TOKENS, Heads, Pattern
from gradgate.gpu.ops.moba import attention_pattern, moba_select
from gradgate.gpu.ops.spans import CHUNK
from gradgate.gpu.tensor import Tensor
from gradgate.oracle.ops import attention, moba
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.layers import HEAD_SIZE
from gradgate.parity.compare.sampling import HeadLayout
from gradgate.parity.ops.attention_rounded import BlockwiseAttention
from gradgate.parity.samples import DOCUMENTS, HUGE, document_positions, spread
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.reference import Expected, reference
from gradgate.parity.spec.rounding import Rounding, exact
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, OpSubject, Uploads

# Beyond this, T x T masks are too large, and the blockwise form without rounding is the truth.
LONGEST_DENSE = 2048

AXES = {"positions": "B _", "selected": "B _ H _", "qkv": "BT 3HN", "*": "BT HN"}

AXIS_NAMES = {"*": ("tokens", "heads")}


@reference(AXES, internal=("lse", "queries", "firsts", "starts", "places"))
def attention_forward(
    qkv: Array,
    positions: Array,
    selected: Array | None,
    chunk: int,
    N: int,
    group: int,
    window: int = 0,
    rounding: Rounding | None = None,
) -> Expected:
    q, k, v = split_qkv(qkv, positions, N, group)
    if rounding or positions.shape[1] > LONGEST_DENSE:
        mask = positions, selected, chunk
        y = BlockwiseAttention(q, k, v, *mask, rounding or exact, window).forward()
    else:
        y, _ = attention.attention_forward(q, k, v, _visible(positions, selected, chunk, window))
    return {"y": y.reshape(positions.size, -1)}


@reference(AXES | {"out": "BT 3HN"})
def attention_backward(
    dy: Array,
    qkv: Array,
    positions: Array,
    selected: Array | None,
    chunk: int,
    N: int,
    group: int,
    window: int = 0,
    rounding: Rounding | None = None,
) -> Expected:
    q, k, v = split_qkv(qkv, positions, N, group)
    dy = dy.reshape(q.shape)
    if rounding or positions.shape[1] > LONGEST_DENSE:
        blockwise = BlockwiseAttention(
            q, k, v, positions, selected, chunk, rounding or exact, window
        )
        grads = blockwise.backward(dy, blockwise.forward())
    else:
        _, p = attention.attention_forward(q, k, v, _visible(positions, selected, chunk, window))
        grads = attention.attention_backward(dy, p, q, k, v)
    dk, dv = (attention.share_heads_backward(d, group) for d in grads[1:])
    return {"out": np.concatenate([grads[0], dk, dv], axis=2).reshape(qkv.shape)}


def split_qkv(qkv: Array, positions: Array, N: int = HEAD_SIZE, group: int = 1) -> list[Array]:
    """Splits packed rows into q, k and v, each (B,T,H,N). A shared head is repeated."""
    q, k, v = HeadLayout(N=N, group=group).heads_of(qkv.reshape(*positions.shape, -1))
    return [q, *(attention.share_heads_forward(x, group) for x in (k, v))]


def _visible(positions: Array, selected: Array | None, chunk: int, window: int) -> Array:
    if selected is None:
        return attention.causal_mask(positions, window)
    return moba.moba_mask(selected, positions, chunk)


def add_sinks(q: Array, k: Array, v: Array, sinks: Array) -> None:
    """Gives one channel of q and k (B,T,H,N) the part that it has in a trained model.

    It moves all scores by over 90, where exp leaves float32: up in even key heads, down in odd
    ones. The `sinks` (B,T) lead by about 6. Their values are small, so they hide no other token's.
    """
    q[..., 0], k[..., 0] = 4 * q.shape[-1] ** 0.5, 24 * (-1) ** np.arange(k.shape[2])
    k[sinks, :, 0] += 1.5
    v[sinks] /= 100


@dataclass(frozen=True)
class AttentionCase(OpCase):
    """Attention with its scores times `sharpness`. With `tied`, all blocks hold the same keys.

    With `sinks`, each document's first token takes most of the attention.
    """

    chunk: int = 64
    top_k: int = 0
    window: int = 0
    sharpness: float = 1
    tied: bool = False
    sinks: bool = False
    heads: Heads = RWKV_HEADS

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        N, group = self.heads
        values = spread(rng, (self.B, self.T, (self.H + 2 * self.H // group) * N))
        q, k, v = HeadLayout(self.B, N, group).heads_of(values)
        q *= self.sharpness / self.magnitude
        k *= self.magnitude
        v *= self.magnitude
        if self.sinks:
            add_sinks(q, k, v, document_positions(self.B, self.T, self.documents) == 0)
        if self.tied:
            k[:] = k[:, np.arange(self.T) % self.chunk]
        qkv, dy = self.upload(p, values), self.random(p, rng, self.H * N)
        pattern = attention_pattern(p, qkv, positions, self.chunk, self.top_k, self.window, N)
        attended = gpu.attention_forward(p, qkv, pattern, self.heads)
        p.phase = "backward"
        gpu.attention_backward(p, dy, qkv, pattern, attended, self.heads)


def draw_window(draw: Draw, T: int, *tiles: int) -> int:
    """A window for one case in three, which may be as long as the row or longer."""
    return draw.size(T + 1, *tiles) if draw.one_in(3) else 0


class Attention(OpSubject):
    op = "attention"  # for its subclasses in other files too
    intricate = True

    def strategy(self, draw: Draw) -> Inputs:
        heads = Heads(draw.choice(HEAD_SIZES), draw.choice((1, 2, 3)))
        most, longest = (2, 200) if heads.N <= SLICE else (1, STAGE_TOKENS + 2)  # to keep it quick
        B, T, G = draw.size(most), draw.size(longest, CHUNK, STAGE_TOKENS), draw.size(most)
        x = self._inputs(draw, draw.positions(B, T, CHUNK, STAGE_TOKENS), G, heads)
        return x | {"window": draw_window(draw, T, CHUNK, STAGE_TOKENS)}

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        return [{"qkv": make.rows(3 * C), "dy": make.rows(C)} | Heads()._asdict()]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        qkv, heads = up.real("qkv"), Heads(x["N"], x["group"])
        pattern = Pattern(up.positions(), window=x.get("window", 0))
        if "top_k" in x:
            selected = moba_select(p, qkv, pattern.positions, x["chunk"], x["top_k"], heads.N)
            pattern = Pattern(pattern.positions, selected, x["chunk"])
        attended = gpu.attention_forward(p, qkv, pattern, heads)
        p.phase = "backward"
        gpu.attention_backward(p, up.real("dy"), qkv, pattern, attended, heads)

    def _inputs(self, draw: Draw, positions: Array, G: int, heads: Heads) -> dict[str, Any]:
        rows, (N, group) = positions.size, heads
        q, k, v = (draw.values(rows, count * N, odds=8) for count in (G * group, G, G))
        x = {"qkv": np.hstack([q, k, v]), "dy": draw.values(*q.shape)}
        return {"positions": positions} | x | heads._asdict()


SHARP = AttentionCase(
    "attention-sharp", B=3, T=139, H=2, documents=DOCUMENTS, sharpness=8, hopper=False
)
GROUPED = replace(SHARP, name="attention-grouped", B=2, H=6, sharpness=4, heads=Heads(128, 3))
SINKS = replace(
    SHARP, name="attention-sinks", B=1, T=267, sharpness=1, sinks=True, documents=((70,),)
)
LARGE = replace(SINKS, name="attention-huge", T=139, sinks=False, magnitude=HUGE)
# One token more than whole tiles, and documents that begin after a long one.
LONG = AttentionCase("attention-long", B=1, T=641, documents=((300, 450, 512),), hopper=False)
# The second document is shorter than the window, whose edge crosses the tiles of the others.
WINDOW = replace(
    SINKS, name="attention-window", H=1, sinks=False, documents=((150, 170),), window=33
)
_SHORT = replace(SHARP, B=1, T=101, H=1, sharpness=4, documents=((3,),))
CASES = [
    SHARP,
    GROUPED,
    SINKS,
    WINDOW,
    replace(_SHORT, name="attention-96", heads=Heads(96)),
    replace(_SHORT, name="attention-256", H=2, heads=Heads(256, 2)),
    replace(_SHORT, name="attention-512", B=2, T=37, heads=Heads(512), window=18),
    replace(LARGE, heads=Heads(16, 2)),
    replace(LONG, heads=Heads(32)),
    AttentionCase("attention-many-heads", B=43, T=5, H=13, heads=Heads(16)),  # two bands
    # Over 256 heads, and in `strict` a narrow last band of two tiles.
    AttentionCase("attention-wide", B=1, T=65, H=259, documents=((30, 60),), heads=Heads(16, 7)),
]
SUBJECTS = {"attention": Attention()}

forward = partial(
    Bug.of, file="kernels/attention_mainloop.cuh", case="attention-sharp", op="attention_forward"
)
backward = partial(Bug.of, file="kernels/attention.cu", case="attention-sharp",
                   op="attention_backward")  # fmt: skip
BUGS = [
    forward("sweep-barrier-after-spans", Kind.BARRIER, "__syncthreads();", "",
            before="int begin = shared.spans[0]"),
    forward("sweep-barrier-between-panels", Kind.BARRIER, "__syncthreads();", "",
            before="bool more"),
    forward("only-stage-barrier", Kind.BARRIER, "__syncthreads();", "", before="load(",
            case="attention-512", precisions=("strict",)),
    forward("slices-barrier-before-summing", Kind.BARRIER, "__syncthreads();", "",
            before="int first = warp_index()", case="attention-256"),
    forward("slices-barrier-after-summing", Kind.BARRIER, "__syncthreads();", "", after=".parts;",
            case="attention-256", op="attention_backward"),
    forward("slices-share-channels", Kind.INDEX, "from.first += slice_start();", "",
            file="kernels/attention_tiles.cuh", case="attention-512"),
    forward("row-gets-the-upper-rows", Kind.INDEX, "i % 2 * 2 + r]", "i % 2 * 2]",
            file="kernels/attention_rows.cuh"),
    forward("sweep-copies-unawaited", Kind.WAIT, "wait_for_copies();", ""),
    forward("attention-sees-next", Kind.MASK, "query + 1}", "query + 1 + (earlier == 1)}",
            after="min(earlier, window - 1),", file="kernels/documents.cuh", case="moba-tied",
            check="attention_forward.y"),
    forward("window-one-key-more", Kind.MASK, "window - 1)", "window)", after="min(earlier,",
            file="kernels/documents.cuh", case="attention-window"),
    backward("window-one-query-more", Kind.MASK, "chunk, window),", "chunk, window + 1),",
             file="kernels/documents.cuh", case="attention-window", check="out.v"),
    forward("attention-nothing-seen", Kind.NUMERICS, "total + LOWEST;", "total - infinity();",
            file="kernels/attention.cu"),
    forward("panel-first-tiles-weights", Kind.INDEX, "m, left[m], right", "m, left[0], right",
            file="kernels/attention_tiles.cuh"),
    backward("attention-dq-mean", Kind.SIGN, "dp - along_rows<RegTile>(row_delta)",
             "dp + along_rows<RegTile>(row_delta)", check="out.q"),
    backward("attention-one-head-of-group", Kind.INDEX, "theirs.head += pass;", "",
             case="attention-grouped", check="attention_backward.out.k"),
    backward("keys-barrier-between-sweeps", Kind.BARRIER, "__syncthreads();", "", case="moba-tied",
             precisions=("strict",)),
    backward("attention-keys-outlast-document", Kind.MASK,
             "(same_document(t) ? inside : outside) = t;", "inside = t;",
             file="kernels/documents.cuh"),
    backward("softmax-total-scaled", Kind.FORMULA, "* (1 / SCALE)", "", file="kernels/softmax.cuh"),
]  # fmt: skip
