"""Checks of the gated RMSNorm of each head."""

from dataclasses import dataclass
from functools import partial

from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import gated_norm as gpu
from gradgate.gpu.ops.delta_rule import HEAD_SIZES
from gradgate.gpu.tensor import FLOAT32, Tensor
from gradgate.oracle.ops.rms_norm import rms_norm_backward, rms_norm_forward
from gradgate.oracle.ops.shapes import merge_heads, split_heads
from gradgate.oracle.ops.swiglu import swiglu_backward, swiglu_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.ops.rms_norm import EPSILONS
from gradgate.parity.samples import HUGE, spread
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.reference import Expected, added, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, OpSubject, Uploads

AXIS_NAMES = {"dweight": ("channel",), "*": ("tokens", "channel")}
AXES = {"weight": "_", "dweight": "_", "*": "S _"}


def _normed(x: Array, weight: Array, eps: float) -> Array:
    return merge_heads(rms_norm_forward(split_heads(x, weight.size), weight, eps))


@reference(AXES)
def gated_norm_forward(x: Array, z: Array, weight: Array, eps: float) -> Expected:
    return {"out": swiglu_forward(z, _normed(x, weight, eps))}


@reference(AXES, sums=("dweight",))
def gated_norm_backward(
    dy: Array,
    x: Array,
    z: Array,
    weight: Array,
    eps: float,
    dweight: Array | None,
    accumulate: bool,
) -> Expected:
    normed, N = _normed(x, weight, eps), weight.size
    dz, dnormed = swiglu_backward(dy, z, normed)
    dx, grad = rms_norm_backward(split_heads(dnormed, N), split_heads(x, N), weight, eps)
    trainable = {} if dweight is None else {"dweight": added(dweight, grad, accumulate)}
    return {"dx": merge_heads(dx), "dz": dz, "y": swiglu_forward(z, normed)} | trainable


@dataclass(frozen=True)
class GatedNormCase(OpCase):
    """Heads of 128 that are huge, and others so small that ε counts."""

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        for size in (HUGE, 1e-3):
            x = self.upload(p, spread(rng, (self.T, self.H * 128), size))
            z, dy = (self.random(p, rng, self.H * 128) for _ in range(2))
            weight, dweight = (p.runtime.tensor(spread(rng, (128,)), FLOAT32) for _ in range(2))
            p.phase = "forward"
            gpu.gated_norm_forward(p, x, z, weight, EPSILONS[0])
            p.phase = "backward"
            gpu.gated_norm_backward(p, dy, x, z, weight, EPSILONS[0], dweight, accumulate=True)


class GatedNorm(OpSubject):
    dinput = "dx"

    def strategy(self, draw: Draw) -> Inputs:
        N = draw.choice(HEAD_SIZES)
        rows, C = draw.matrix(10 * N, N)
        x = {name: draw.values(rows, C, odds=3) for name in ("x", "z", "dy")}
        x |= {name: draw.values(N) for name in ("weight", "dweight")[: draw.size(2)]}
        return x | {"eps": draw.choice(EPSILONS), "accumulate": draw.one_in(3)}

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        x = {name: make.rows(C) for name in ("x", "z", "dy")}
        vectors = {name: make.fixed(64) for name in ("weight", "dweight")}
        return [x | vectors | {"eps": 1e-2, "accumulate": False}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        inputs = up.real("x"), up.real("z"), up.float32("weight"), x["eps"]
        gpu.gated_norm_forward(p, *inputs)
        p.phase = "backward"
        gpu.gated_norm_backward(p, up.real("dy"), *inputs, up.float32("dweight"), x["accumulate"])


CASES = [
    GatedNormCase("gated-norm", B=1, T=5, H=5, magnitude=3),
    GatedNormCase("gated-norm-huge", B=1, T=3, magnitude=HUGE),
]
SUBJECTS = {"gated-norm": GatedNorm()}

bug = partial(Bug.of, file="kernels/gated_norm.cu", case="gated-norm", op="gated_norm_backward")
BUGS = [
    bug("gated-norm-gate-and-input", Kind.WIRING, "(gate, input * scale * w)",
        "(input * scale * w, gate)", op="gated_norm_forward"),
    bug("gated-norm-weight-before-gate", Kind.TERM, "dnormed * unit;", "d * unit;",
        only="gated_norm_backward.dweight"),
]  # fmt: skip
