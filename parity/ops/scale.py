"""Checks of the multiplication by a constant."""

from dataclasses import dataclass
from functools import partial

from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import scale as gpu
from gradgate.gpu.tensor import FLOAT32, Tensor
from gradgate.oracle.ops.scale import scale_backward, scale_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.compare.metric import Check
from gradgate.parity.samples import HUGE
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.differences import check_slopes
from gradgate.parity.spec.reference import Expected, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, OpSubject, Uploads

AXIS_NAMES = {"*": ("tokens", "channel")}


@reference({"gain": "_", "*": "S _"})
def scale(x: Array, factor: float, add: Array | None, gain: Array | None) -> Expected:
    return {"out": scale_forward(x, factor * (1 if gain is None else gain.item()), add)}


@dataclass(frozen=True)
class ScaleCase(OpCase):
    """Scaling with and without an addend, on several blocks of which the last is partly empty."""

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        x, add = (self.random(p, rng, 72) for _ in range(2))
        gpu.scale(p, gpu.scale(p, x, 12.0), -0.22, add, p.runtime.tensor([1.7], FLOAT32))


class Scale(OpSubject):
    def strategy(self, draw: Draw) -> Inputs:
        shape = draw.size(40), draw.size(300, 128, step=8)
        x = {"x": draw.values(*shape), "factor": draw.choice((12.0, 0.22, -0.0625))}
        x |= {"gain": draw.values(1)} if draw.one_in(3) else {}
        return x | ({"add": draw.values(*shape)} if draw.one_in(2) else {})

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        return [{"x": make.rows(C), "add": make.rows(C), "factor": 0.25}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        gpu.scale(p, up.real("x"), x["factor"], up.real("add"), up.float32("gain"))

    def differences(self, x: Inputs) -> list[Check]:
        """The kernel is its own backward, so x also serves as dy."""
        dy, factor = x["x"], x["factor"]
        gradients = {"x": scale_backward(dy, factor)}
        return check_slopes(lambda own: dy * scale_forward(own["x"], factor), x, gradients)


CASES = [ScaleCase("scale", B=1, T=37), ScaleCase("scale-huge", B=1, T=3, magnitude=HUGE)]
SUBJECTS = {"scale": Scale()}

bug = partial(Bug.of, file="kernels/scale.cu", case="scale", op="scale")
BUGS = [
    bug("scale-addend-scaled", Kind.FORMULA, "scaled + load<8>", "scaled + factor * load<8>"),
]  # fmt: skip
