"""Checks of the elementwise functions."""

from dataclasses import dataclass
from functools import partial

from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import activation as gpu
from gradgate.gpu.ops.activation import PER_BLOCK
from gradgate.gpu.tensor import Tensor
from gradgate.oracle.ops.activations import ACTIVATIONS
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.compare.metric import Check
from gradgate.parity.samples import HUGE, uniform
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.reference import Expected, expected, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, OpSubject, Uploads

KINDS = ("tanh", "sigmoid", "squared_relu")

AXIS_NAMES = {"*": ("tokens", "channel")}


@reference({"*": "S _"})
def activation_forward(x: Array, kind: str) -> Expected:
    return {"x": ACTIVATIONS[kind][0](x)}


@reference({"*": "S _"})
def activation_backward(dy: Array, y: Array, kind: str) -> Expected:
    return {"dy": ACTIVATIONS[kind][1](dy, y)}


@dataclass(frozen=True)
class ActivationCase(OpCase):
    """Each function on inputs of every size up to the magnitude, and a sigmoid that is all shut."""

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        shape = self.B * self.T, 69
        any_size = rng.choice([-1, 1], shape) * self.magnitude ** uniform(rng, shape, -0.5, 1)
        shut = uniform(rng, shape, -80, -40)
        for kind, x in [*((kind, any_size) for kind in KINDS), ("sigmoid", shut)]:
            p.phase, y = "forward", self.upload(p, x)
            gpu.activation_forward(p, y, kind)
            p.phase = "backward"
            gpu.activation_backward(p, self.random(p, rng, shape[1]), y, kind)


class Activation(OpSubject):
    dinput = "dy"

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def strategy(self, draw: Draw) -> Inputs:
        shape = draw.size(3), draw.size(2100, 8, PER_BLOCK)
        return {"x": draw.values(*shape, odds=2), "dy": draw.values(*shape)}

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        return [{"x": make.rows(C), "dy": make.rows(C)}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        y = up.real("x")
        gpu.activation_forward(p, y, self._kind)
        p.phase = "backward"
        gpu.activation_backward(p, up.real("dy"), y, self._kind)

    def differences(self, x: Inputs) -> list[Check]:
        x = {**x, "kind": self._kind}
        return super().differences({**x, "y": expected("activation_forward", x)["x"]})


CASES = [ActivationCase("activations-saturated", B=1, T=39, magnitude=HUGE)]
SUBJECTS = {kind.replace("_", "-"): Activation(kind) for kind in KINDS}

bug = partial(Bug.of, file="kernels/activation.cu", case="rwkvx-small", op="activation_forward")
BUGS = [
    bug("activation-last-element", Kind.MASK, "activate(read_run(x, count))",
        "activate(read_run(x, count - 1))"),
    bug("activation-slope-of-gradient", Kind.FORMULA, "slope(load<8>(y + start))",
        "slope(load<8>(dy + start))", after="(dy + start) *", op="activation_backward"),
]  # fmt: skip
