"""Checks of LayerNorm with its token shifts."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import norm_shift as gpu
from gradgate.gpu.ops.norm_shift import MAX_WIDTH
from gradgate.gpu.ops.rms_norm import rms_norm_backward, rms_norm_forward
from gradgate.gpu.tensor import FLOAT32, Tensor
from gradgate.oracle.ops.layer_norm import layer_norm_backward, layer_norm_forward
from gradgate.oracle.ops.token_shift import token_shift_backward, token_shift_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.layers import HEAD_SIZE
from gradgate.parity.samples import HUGE, spread, uniform
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.reference import Expected, added, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, OpSubject, Uploads

AXES = {"vectors": "", "dvectors": "K _", "y": "K BT _", "dy": "K BT _", "*": "BT _"}
AXES |= dict.fromkeys(("positions", "before", "after", "dafter", "dbefore"), "B _")
AXIS_NAMES = {
    "after": ("batch", "channel"),
    "dbefore": ("batch", "channel"),
    "dvectors": ("channel",),
    "*": ("tokens", "channel"),
}


@reference(AXES, internal=("stats",))
def norm_shift_forward(
    x: Array, positions: Array, vectors: Array, before: Array | None, after: Array | None
) -> Expected:
    weight, bias, *mixes = vectors
    normed, positions = _preceded(layer_norm_forward(x, weight, bias), positions, before)
    shifted = [token_shift_forward(normed, mix, positions) for mix in mixes] or [normed]
    y = np.stack(shifted)[:, :, 1:].reshape(-1, *x.shape)
    return {"y": y} | ({} if after is None else {"after": normed[:, -1]})


@reference(AXES, sums=("dvectors",))
def norm_shift_backward(
    dy: Array,
    dresidual: Array | None,
    x: Array,
    positions: Array,
    vectors: Array,
    dvectors: Array | None,
    accumulate: bool,
    before: Array | None,
    dafter: Array | None,
    dbefore: Array | None,
) -> Expected:
    weight, bias, *mixes = vectors
    dnormed, dmixes, expected = dy[0], [], {}
    if mixes:
        normed, places = _preceded(layer_norm_forward(x, weight, bias), positions, before)
        dnormed = np.zeros_like(normed)
        dnormed[:, -1] = 0 if dafter is None else dafter
        for d, mix in zip(dy, mixes, strict=True):
            dinput, dmix = token_shift_backward(_preceded(d, positions)[0], normed, mix, places)
            dnormed += dinput
            dmixes.append(dmix)
        if dbefore is not None:
            expected["dbefore"] = dnormed[:, 0]
        dnormed = dnormed[:, 1:].reshape(x.shape)
    dx, dweight, dbias = layer_norm_backward(dnormed, x, weight)
    if dvectors is not None:
        expected["dvectors"] = added(dvectors, np.stack([dweight, dbias, *dmixes]), accumulate)
    return {"out": added(dresidual, dx)} | expected


def _preceded(x: Array, positions: Array, before: Array | None = None) -> tuple[Array, Array]:
    """Puts `before`, or zero, in front of each row. Returns (B,1+T,C) and its positions."""
    longer = np.pad(x.reshape(*positions.shape, -1), ((0, 0), (1, 0), (0, 0)))
    longer[:, 0] = 0 if before is None else before
    return longer, np.pad(positions, ((0, 0), (1, 0)))


@dataclass(frozen=True)
class NormCase(OpCase):
    """LayerNorm with its shifts, and RMSNorm, on rows of H heads' width.

    If `extreme`, a third of the rows are so small that ε counts, and a third lie far from zero.
    If `massive`, one channel is huge. As in trained models its weight is small, so it hides none.
    """

    extreme: bool = False
    massive: bool = False
    shifts: int = 1

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        rows, C, eps = self.B * self.T, self.H * HEAD_SIZE, 1e-5
        values, gain = spread(rng, (rows, C), self.magnitude), self.magnitude**0.5
        parameters = uniform(rng, (2, 2 + self.shifts, C), 0.2, 1)
        parameters[0, :2] *= gain
        if self.massive:
            values[:, 7] *= HUGE / self.magnitude
            parameters[0, 0, 7] *= self.magnitude / HUGE
        if self.extreme:
            values[::3] *= 3e-3
            values[1::3] += 300
        x, dresidual = self.upload(p, values), self.upload(p, spread(rng, (rows, C), gain))
        dys = p.runtime.tensor(spread(rng, (self.shifts, rows, C), self.magnitude), p.real)
        vectors, dvectors = (p.runtime.tensor(a, FLOAT32) for a in parameters)

        stats = gpu.norm_shift_forward(p, x, positions, vectors).stats
        rms_norm_forward(p, x, vectors[0], eps)
        p.phase = "backward"
        dy = dys[0]
        gpu.norm_shift_backward(p, dys, dresidual, x, positions, vectors, stats, dvectors, True)
        rms_norm_backward(p, dy, dresidual, x, vectors[0], eps, dvectors[0], True, p.empty(rows, C))


class NormShift(OpSubject):
    addends = ("dresidual",)

    def strategy(self, draw: Draw) -> Inputs:
        rows, C = draw.matrix(MAX_WIDTH, HEAD_SIZE)
        B = draw.choice([B for B in (1, 2, 3) if rows % B == 0])
        shifts = draw.choice((0, 1, 6))
        vectors = np.vstack([draw.values(1, C), draw.values(1, C), draw.between(0, 1, shifts, C)])
        return {
            "positions": draw.positions(B, rows // B, 2),
            "x": draw.values(rows, C, odds=2),
            "vectors": vectors,
            "dy": draw.values(max(shifts, 1), rows, C),
            "dvectors": draw.values(*vectors.shape),
            "accumulate": draw.one_in(3),
        } | ({"dresidual": draw.values(rows, C)} if draw.one_in(2) else {})

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        x = {name: make.rows(C) for name in ("x", "dy", "dresidual")}
        vectors = {name: make.fixed(3, C) for name in ("vectors", "dvectors")}
        return [x | vectors | {"accumulate": False}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        inputs = up.real("x"), up.positions(), up.float32("vectors")
        y, stats = gpu.norm_shift_forward(p, *inputs)
        p.phase = "backward"
        dy = up.real("dy").reshape(*y.shape)
        dresidual, dvectors = up.real("dresidual"), up.float32("dvectors")
        gpu.norm_shift_backward(p, dy, dresidual, *inputs, stats, dvectors, x["accumulate"])


CASES = [
    NormCase("norms-extreme", B=2, T=19, H=5, documents=((4, 7),), extreme=True),
    NormCase("norms-tall", B=1, T=3077, documents=((1000, 1001),)),  # row blocks of 3 to 11 rows
    NormCase("norms-huge", B=1, T=19, H=2, documents=((4,),), shifts=6, magnitude=HUGE),
    NormCase("norms-massive", B=1, T=9, H=18, massive=True, magnitude=100),
    NormCase("norms-widest", B=1, T=1, H=MAX_WIDTH // HEAD_SIZE),
]
SUBJECTS = {"norm-shift": NormShift()}

forward = partial(Bug.of, file="kernels/norm_shift.cu", case="norms-extreme",
                  op="norm_shift_forward")  # fmt: skip
backward = partial(Bug.of, file="kernels/norm_shift.cu", case="norms-extreme",
                   op="norm_shift_backward")  # fmt: skip
BUGS = [
    forward("norm-variance-in-one-pass", Kind.NUMERICS, "centred(i) * centred(i)",
            "input[i] * input[i] - mean[i] * mean[i]", precisions=("strict",)),
    forward("shift-across-documents", Kind.CARRY, "upcoming_positions[i] == 0; if (first",
            "first + i == 0; if (first"),
    forward("strip-past-last-row", Kind.TAIL, "min(begin + block_rows, rows)", "begin + block_rows",
            file="kernels/row_block.cuh", case="norms-tall", check="launch"),
    forward("strips-always-two-rows", Kind.FROZEN, '"block_rows": self.height', '"block_rows": 2',
            file="ops/row_blocks.py", case="norms-tall"),
    backward("seam-gradient-never-enters", Kind.CARRY,
             "from_later = block.read(dafter, row / T); for", "from_later = Vec{}; for",
             case="seams"),
]  # fmt: skip
