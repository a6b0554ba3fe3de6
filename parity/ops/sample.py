"""Checks of the kernels with which the gate itself samples large tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import sample as gpu
from gradgate.gpu.tensor import FLOAT64, INT32, UINT8, Tensor
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.compare import bounds
from gradgate.parity.samples import spread
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.reference import Expected, Versus, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, OpSubject, Uploads


@reference({})
def extremes(x: Array, written: Mapping[str, Array]) -> Expected:
    """Compares the best scores, and those at their indices, since either of two equals will do."""
    scores = np.where(np.isnan(x.ravel()), np.inf, [x.ravel(), -x.ravel()])
    got = []
    for own, (indices, claimed) in zip(scores, written["best"].transpose(1, 2, 0), strict=True):
        index = indices[claimed.argmax()]
        got.append([claimed.max(), own[int(index)] if 0 <= index < x.size else np.nan])
    best, found = (  # in the result's shape, by which a failure is placed
        np.broadcast_to(np.clip(x, None, 1e300), written["best"].shape)
        for x in (scores.max(axis=1, keepdims=True), np.array(got))
    )
    return {"best": Versus(best, bounds.COPY, 1, found)}


@reference({}, as_stored=True)
def gather(x: Array, rows: Array, columns: Array) -> Expected:
    return {"out": Versus(x[np.ix_(rows, columns)], bounds.COPY, 1)}


def _record(p: Program, x: Tensor, rows: Tensor, columns: Tensor, blocks: int) -> None:
    gpu.extremes(p, x, p.empty(blocks * gpu.WARPS, 2, 2, dtype=FLOAT64))
    size = x.dtype.itemsize
    out = p.empty(rows.size, columns.size, size, dtype=UINT8)
    gpu.gather(p, replace(x, shape=(*x.shape, size), dtype=UINT8), rows, columns, out)


@dataclass(frozen=True)
class SampleCase(OpCase):
    """Extremes at either end, among values of one sign, and NaN; more or fewer than the threads."""

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        for first, last, mean, blocks in ((9.1, -9.1, 0, 2), (-9, 9, -20, 1), (0, np.nan, 20, 13)):
            x = mean + spread(rng, (self.T, 72))
            x[0, 0], x[-1, -1] = mean + first, mean + last
            rows, columns = (p.runtime.tensor(rng.permutation(n)[1::2], INT32) for n in x.shape)
            _record(p, self.upload(p, x), rows, columns, blocks)


class Sample(OpSubject):
    far = None

    def strategy(self, draw: Draw) -> Inputs:
        x = draw.values(draw.size(40), draw.size(300, 32, 256))
        return {"x": x, "step": draw.size(5), "blocks": draw.size(3)}

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        return []  # its results have no row for each token

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        rows, columns = (p.runtime.tensor(range(n)[:: -x["step"]], INT32) for n in x["x"].shape)
        _record(p, up.real("x"), rows, columns, x["blocks"])


CASES = [SampleCase("sample", B=1, T=37)]
SUBJECTS = {"sample": Sample()}

bug = partial(Bug.of, file="kernels/sample.cu", case="sample")
BUGS = [
    bug("extremes-miss-nan", Kind.TERM, "value != value ? infinity() :", "", op="extremes"),
    bug("gather-one-byte", Kind.INDEX, "= from[byte]", "= from[0]", op="gather"),
]  # fmt: skip
