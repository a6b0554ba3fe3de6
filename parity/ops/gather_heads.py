"""Checks of the rearranging of heads."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import gather_heads as gpu
from gradgate.gpu.tensor import INT32, Tensor
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.samples import HUGE
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.reference import Expected, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, OpSubject, Uploads

AXIS_NAMES = {"*": ("tokens", "channel")}


@reference({"picks": "_ _", "*": "S _"})
def gather_heads(picks: Array, size: int, a: Array, b: Array | None, c: Array | None) -> Expected:
    sources = [x for x in (a, b, c) if x is not None]
    heads = np.hstack([*sources, np.zeros((len(a), size))]).reshape(len(a), -1, size)  # -1 is zero
    return {"out": heads[:, picks].sum(axis=2).reshape(len(a), -1)}


@dataclass(frozen=True)
class GatherCase(OpCase):
    """Every head of three tensors, alone and in pairs, in rows that take several blocks."""

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        size, counts = 72, (3, 4, 5)
        picks = [(head, other) for head in range(sum(counts)) for other in (-1, 11 - head)]
        sources = (self.random(p, rng, count * size) for count in counts)
        gpu.gather_heads(p, p.runtime.tensor(picks, INT32), size, *sources)


class GatherHeads(OpSubject):
    def strategy(self, draw: Draw) -> Inputs:
        rows, size = draw.size(9), draw.size(520, 128, step=gpu.RUN)
        counts = {name: draw.size(5) for name in "abc"[: draw.size(3)]}
        picks = draw.rng.integers([0, -1], sum(counts.values()), (draw.size(12), 2), np.int32)
        x = {name: draw.values(rows, count * size) for name, count in counts.items()}
        return x | {"picks": picks, "size": size}

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        x = {name: make.rows(C) for name in "abc"}
        return [x | {"picks": np.array([[2, -1], [0, 1]]), "size": C}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        heads = sum(x[name].shape[1] for name in "abc" if name in x) // x["size"]
        if x["picks"][:, 0].min() < 0:
            raise ValueError("each head needs a first pick")
        gpu.gather_heads(p, up.indices("picks", heads, least=-1), x["size"], *map(up.real, "abc"))


CASES = [GatherCase("gather-heads", B=1, T=3, magnitude=HUGE)]
SUBJECTS = {"gather-heads": GatherHeads()}

bug = partial(Bug.of, file="kernels/gather_heads.cu", case="gather-heads", op="gather_heads")
BUGS = [bug("gather-never-adds-first-head", Kind.TERM, "second < 0", "second <= 0")]
