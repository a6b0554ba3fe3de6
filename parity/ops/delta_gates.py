"""Checks of the gated delta rule's β and log-decay."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import delta_gates as gpu
from gradgate.gpu.tensor import FLOAT32, Tensor
from gradgate.oracle.ops import delta_gates
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.samples import HUGE, spread, uniform
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.reference import Expected, added, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, OpSubject, Uploads

AXIS_NAMES = {"dvectors": ("head",), "out": ("tokens", "b|a"), "*": ("tokens", "head")}
AXES = {"vectors": "_ _", "dvectors": "K _", "*": "S _"}


@reference(AXES)
def delta_gates_forward(ba: Array, vectors: Array) -> Expected:
    beta, g = delta_gates.delta_gates_forward(*np.hsplit(ba, 2), *vectors)
    return {"beta": beta, "g": g}


@reference(AXES, sums=("dvectors",))
def delta_gates_backward(
    dbeta: Array, dg: Array, ba: Array, vectors: Array, dvectors: Array | None, accumulate: bool
) -> Expected:
    db, da, *grads = delta_gates.delta_gates_backward(dbeta, dg, *np.hsplit(ba, 2), *vectors)
    own = {} if dvectors is None else {"dvectors": added(dvectors, np.stack(grads), accumulate)}
    return {"out": np.hstack([db, da])} | own


@dataclass(frozen=True)
class GatesCase(OpCase):
    """Inputs in each of these ranges, where the sigmoid and the softplus saturate or do not."""

    ranges: tuple[tuple[float, float], ...] = ((-6, 6), (-40, -20), (20, 40), (-HUGE, HUGE))

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        def random(rows: int) -> Tensor:
            return p.runtime.tensor(spread(rng, (rows, self.H)), FLOAT32)

        for bounds in self.ranges:
            ba, vectors = self.upload(p, uniform(rng, (self.T, 2 * self.H), *bounds)), random(2)
            p.phase = "forward"
            gpu.delta_gates_forward(p, ba, vectors)
            p.phase = "backward"
            gpu.delta_gates_backward(
                p, random(self.T), random(self.T), ba, vectors, random(2), True
            )


class DeltaGates(OpSubject):
    dout = "dbeta"

    def strategy(self, draw: Draw) -> Inputs:
        rows, H = draw.size(40), draw.size(70, 32)
        x = {name: draw.values(rows, H).astype(np.float32) for name in ("dbeta", "dg")}
        x |= {"ba": draw.values(rows, 2 * H, odds=3), "vectors": draw.between(-5, 3, 2, H)}
        x |= {"dvectors": draw.values(2, H)} if draw.one_in(2) else {}
        return x | {"accumulate": draw.one_in(3)}

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        x = {"ba": make.rows(2 * C), "dbeta": make.rows(C), "dg": make.rows(C), "accumulate": False}
        return [x | {name: make.fixed(2, C) for name in ("vectors", "dvectors")}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        inputs = up.real("ba"), up.float32("vectors")
        gpu.delta_gates_forward(p, *inputs)
        p.phase = "backward"
        dbeta, dg, dvectors = map(up.float32, ("dbeta", "dg", "dvectors"))
        gpu.delta_gates_backward(p, dbeta, dg, *inputs, dvectors, x["accumulate"])


CASES = [GatesCase("delta-gates", B=1, T=7, H=35)]
SUBJECTS = {"delta-gates": DeltaGates()}

bug = partial(Bug.of, file="kernels/delta_gates.cu", case="delta-gates", op="delta_gates_forward")
BUGS = [
    bug("beta-from-a", Kind.INDEX, "row, sigmoid(own.b)),", "row, sigmoid(own.step)),"),
    bug("decay-rate-gradient", Kind.FORMULA, "+= ddecay * own.g", "+= ddecay * own.rate",
        op="delta_gates_backward", only="delta_gates_backward.dvectors"),
    bug("softplus-overflows", Kind.NUMERICS, "fmaxf(e, 0) + log1pf(expf(-fabsf(e)))",
        "log1pf(expf(e))"),
]  # fmt: skip
