"""Checks of dropout, whose mask must be the oracle's in every bit."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import dropout as gpu
from gradgate.gpu.tensor import INT32, Tensor
from gradgate.oracle.ops.dropout import dropout_backward, dropout_forward, philox
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.dropout import CHANNELS, LEVELS
from gradgate.parity.compare.metric import Check
from gradgate.parity.samples import HUGE, dropout_keys
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.differences import check_slopes
from gradgate.parity.spec.reference import Expected, added, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Far, Inputs, LastRow, Maker, OpSubject, Uploads

AXIS_NAMES = {"*": ("tokens", "channel")}


@reference({"keys": "S", "*": "S _"})
def dropout(x: Array, keys: Array, threshold: int, stream: int, add: Array | None) -> Expected:
    return {"out": added(add, dropout_forward(x, keys, threshold, stream))}


@dataclass(frozen=True)
class DropoutCase(OpCase):
    """Dropout at each of the `widths`, with and without an addend.

    One threshold is a value that the mask draws, so that "below" and "up to" differ. The other
    is the case's own.
    """

    widths: tuple[int, ...] = (72, 70, 1)
    threshold: int = LEVELS // 10

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        drawn = dropout_keys(rng, self.T)
        keys, stream = p.runtime.tensor(drawn, INT32), 2**31 - 5
        tie = int(philox(0, drawn[0], stream, 0)[0]) % LEVELS
        for C in self.widths:
            gpu.dropout(p, self.random(p, rng, C), keys, tie, stream)
            gpu.dropout(p, self.random(p, rng, C), keys, self.threshold, 3, self.random(p, rng, C))


class Dropout(OpSubject):
    far = Far(C=128)  # so that the number of runs passes 2³¹ too

    def strategy(self, draw: Draw) -> Inputs:
        rows, C = draw.size(40), draw.size(300, CHANNELS, 128)
        x = {"x": draw.values(rows, C), "keys": dropout_keys(draw.rng, rows)}
        x |= {"add": draw.values(rows, C)} if draw.one_in(2) else {}
        threshold = draw.choice((LEVELS // 10, LEVELS // 2, 0, LEVELS - 1))
        return x | {"threshold": threshold, "stream": int(draw.rng.integers(2**31))}

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        x = {"x": make.rows(C), "add": make.rows(C), "keys": np.arange(make.T).view(LastRow)}
        return [x | {"threshold": LEVELS // 2, "stream": 1}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        keys = up.indices("keys", 2**31, least=-(2**31))
        gpu.dropout(p, up.real("x"), keys, x["threshold"], x["stream"], up.real("add"))

    def differences(self, x: Inputs) -> list[Check]:
        """The kernel is its own backward, so x also serves as dy."""
        dy, mask = x["x"], (x["keys"], x["threshold"], x["stream"])
        gradients = {"x": dropout_backward(dy, *mask)}
        return check_slopes(lambda own: dy * dropout_forward(own["x"], *mask), x, gradients)


CASES = [
    DropoutCase("dropout", B=1, T=37),
    DropoutCase("dropout-huge", B=1, T=3, widths=(2056,), threshold=LEVELS - 64, magnitude=HUGE),
]
SUBJECTS = {"dropout": Dropout()}

bug = partial(Bug.of, file="kernels/dropout.cu", case="dropout", op="dropout")
BUGS = [
    bug("dropout-not-scaled", Kind.FORMULA, "threshold ? 0 : scale", "threshold ? 0 : 1"),
    bug("dropout-one-mask-for-all-modules", Kind.FORMULA, "u32(stream), 0}", "0, 0}"),
    bug("dropout-tie-dropped", Kind.FORMULA, "0xffff) < threshold", "0xffff) <= threshold"),
]  # fmt: skip
