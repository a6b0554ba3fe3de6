"""Checks of the token embedding."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import embedding as gpu
from gradgate.gpu.ops.embedding import PIECE, SORTERS
from gradgate.gpu.tensor import FLOAT32, INT32, Tensor
from gradgate.oracle.ops import embedding
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.layers import HEAD_SIZE
from gradgate.parity.samples import HUGE, spread
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.reference import Expected, added, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Far, Inputs, Maker, OpSubject, Uploads

AXIS_NAMES = {"dtable": ("token id", "channel"), "*": ("tokens", "channel")}


@reference({"ids": "_", "*": "_ S"})
def embedding_forward(ids: Array, table: Array) -> Expected:
    return {"out": embedding.embedding_forward(ids, table)}


@reference({"ids": "_", "*": "_ S"})
def embedding_backward(dy: Array, ids: Array, dtable: Array, accumulate: bool) -> Expected:
    return {"dtable": added(dtable, embedding.embedding_backward(dy, ids, len(dtable)), accumulate)}


@dataclass(frozen=True)
class SkewedCase(OpCase):
    """The embedding's gradient where a few of V tokens fill most rows, and many never occur."""

    V: int = 64

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        rows, C = self.B * self.T, self.H * HEAD_SIZE
        tokens = rng.permutation(self.V)[rng.zipf(1.3, rows) % self.V]
        ids, dy = p.runtime.tensor(tokens, INT32), self.upload(p, spread(rng, (rows, C)))
        p.phase = "backward"
        gpu.embedding_backward(p, dy, ids, p.empty(self.V, C, dtype=FLOAT32), accumulate=False)


@dataclass(frozen=True)
class HighIdsCase(OpCase):
    """The look-up and its gradient, on tokens from all over a large vocabulary and its last."""

    V: int = 64

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        tokens = np.maximum(rng.integers(self.V, size=self.T), rng.choice([0, self.V - 1], self.T))
        table, dtable = spread(rng, (2, self.V, 4), self.magnitude)
        ids = p.runtime.tensor(tokens, INT32)
        gpu.embedding_forward(p, ids, p.runtime.tensor(table, p.real))
        p.phase, dy = "backward", self.random(p, rng, 4)
        gpu.embedding_backward(p, dy, ids, p.runtime.tensor(dtable, FLOAT32), accumulate=True)


class Embedding(OpSubject):
    far = Far(B=2**15 - 2**8, T=2, C=2**17)  # few tokens, since a block sorts all of them

    def strategy(self, draw: Draw) -> Inputs:
        rows, V, C = draw.size(40), draw.size(40), draw.size(1100, 128, 512, step=4)
        if draw.one_in(4):  # several blocks sort, and a token's rows fill whole pieces
            rows, V, C = draw.size(4200, PIECE, 256, SORTERS), draw.size(1100, SORTERS), 4
        x = {name: draw.values(V, C) for name in ("table", "dtable")}
        x |= {"ids": draw.tokens(V, rows), "dy": draw.values(rows, C)}
        return x | {"accumulate": draw.one_in(2)}

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        """The table has a row for each token, so it grows with the batch too."""
        x = {name: make.rows(C) for name in ("table", "dy", "dtable")}
        return [x | {"ids": make.last_tokens, "accumulate": False}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        ids = up.indices("ids", min(len(x["table"]), len(x["dtable"])))
        gpu.embedding_forward(p, ids, up.real("table"))
        p.phase = "backward"
        gpu.embedding_backward(p, up.real("dy"), ids, up.float32("dtable"), x["accumulate"])


CASES = [
    SkewedCase("tokens-skewed", B=1, T=9217, H=5, V=1500),
    HighIdsCase("tokens-high", B=1, T=300, V=151_936, magnitude=HUGE),  # Qwen's vocabulary
]
SUBJECTS = {"embedding": Embedding()}

forward = partial(Bug.of, file="kernels/embedding.cu", case="rows-wide", op="embedding_forward")
backward = partial(Bug.of, file="kernels/embedding.cu", case="tokens-skewed",
                   op="embedding_backward")  # fmt: skip
BUGS = [
    forward("embedding-16-bit-ids", Kind.NUMERICS, "id = ids[row]", "id = ids[row] & 0xffff",
            case="tokens-high"),
    forward("embedding-wild-row", Kind.STRAY, "table + id * C + c));",
            "table + (id << 40) * C + c));", check="launch"),
    forward("embedding-misaligned", Kind.STRAY, "table + id * C + c));",
            "table + id * C + c + 2));", check="launch"),
    backward("embedding-backward-one-turn", Kind.SHORT, "c += 4 * blockDim.x", "c += C",
             before=") { auto row = [&](int i) { return dy + i64(order[i])", case="rows-wide"),
    backward("embedding-piece-short", Kind.SHORT, "sum_over(0, PIECE, row)",
             "sum_over(0, PIECE - 1, row)"),
    backward("embedding-barrier-after-zeroing", Kind.BARRIER, "__syncthreads();", "",
             after="[threadIdx.x] = 0;"),
    backward("embedding-barrier-after-counting", Kind.BARRIER, "__syncthreads();", "",
             before="int total = 0"),
    backward("embedding-barrier-after-totals", Kind.BARRIER, "__syncthreads();", "",
             before="int token = threadIdx"),
    backward("embedding-barrier-before-placing", Kind.BARRIER, "__syncthreads();", "",
             after="count; } }"),
    backward("embedding-counter-read-late", Kind.BARRIER, "__syncwarp();", "",
             after="[slot] + rank;"),
    backward("embedding-counter-read-early", Kind.BARRIER, "__syncwarp();", "",
             after="(alike[i]); }"),
]  # fmt: skip
