"""Checks of the short convolution, with its SiLU and its L2 norms."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import short_conv as gpu
from gradgate.gpu.ops.delta_rule import HEAD_SIZES, DeltaHeads
from gradgate.gpu.tensor import FLOAT32, Tensor
from gradgate.oracle.ops import short_conv
from gradgate.oracle.ops.l2_norm import l2_norm_backward, l2_norm_forward
from gradgate.oracle.ops.swiglu import activate
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.compare.metric import Check
from gradgate.parity.samples import HUGE, spread
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.decoding import (
    STEP_ROWS,
    DecodingSubject,
    Stretch,
    Values,
    draw_stretches,
    example_places,
    places,
    real_rows,
    upload_places,
)
from gradgate.parity.spec.reference import Expected, added, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, OpSubject, Uploads

SMALL_HEADS = DeltaHeads(32, 1)

AXIS_NAMES = {
    "dweight": ("heads", "", "tap"),
    "past": ("slot", "row", "heads"),
    "*": ("tokens", "heads"),
}
AXES = {"positions": "B _", "x": "BT 2GH", "out": "BT 2GH", "*": "BT GN"}
AXES |= dict.fromkeys(("v", "dv"), "BT HN") | dict.fromkeys(("weight", "dweight"), "2GH _ _")


def _heads(y: Array, N: int, group: int) -> list[Array]:
    """(..., C) -> the heads of q, k and v, each (rows,heads,N)."""
    heads = y.reshape(-1, y.shape[-1] // N, N)
    G = heads.shape[1] // (2 + group)
    return np.split(heads, [G, 2 * G], axis=1)


@reference(AXES)
def short_conv_forward(x: Array, weight: Array, positions: Array, N: int, group: int) -> Expected:
    convolved = short_conv.short_conv_forward(x.reshape(*positions.shape, -1), weight, positions)
    return _activated(convolved, N, group)


@reference({})
def short_conv_cached(
    x: Array, weight: Array, positions: Array, slots: Array, N: int, group: int, past: Array
) -> Expected:
    kept, later = past.shape[1], past.copy()
    before = np.where(slots[:, :1, None] >= 0, past[slots[:, 0]], 0)
    seen = np.hstack([before, x.reshape(*slots.shape, -1)])
    convolved = short_conv.short_conv_forward(seen, weight, np.pad(positions, ((0, 0), (kept, 0))))
    for row, slot, count in real_rows(slots):
        later[slot] = seen[row, count : count + kept]
    return _activated(convolved[:, kept:], N, group) | {"past": later}


def _activated(convolved: Array, N: int, group: int) -> dict[str, Array]:
    q, k, v = _heads(activate(convolved, "silu")[0], N, group)
    results = {"q": l2_norm_forward(q), "k": l2_norm_forward(k), "v": v}
    return {name: own.reshape(len(own), -1) for name, own in results.items()}


@reference(AXES, sums=("dweight",))
def short_conv_backward(
    dq: Array,
    dk: Array,
    dv: Array,
    x: Array,
    weight: Array,
    positions: Array,
    N: int,
    group: int,
    dweight: Array | None,
    accumulate: bool,
) -> Expected:
    inputs = x.reshape(*positions.shape, -1), weight, positions
    y, slope = activate(short_conv.short_conv_forward(*inputs), "silu")
    q, k, v = _heads(y, N, group)
    dq, dk = (l2_norm_backward(d.reshape(own.shape), own) for d, own in ((dq, q), (dk, k)))
    dy = np.hstack([dq, dk, dv.reshape(v.shape)]).reshape(y.shape)
    dx, grad = short_conv.short_conv_backward(slope * dy, *inputs)
    trainable = {} if dweight is None else {"dweight": added(dweight, grad, accumulate)}
    return {"out": dx.reshape(x.shape)} | trainable


@dataclass(frozen=True)
class ConvCase(OpCase):
    """The convolution for H key heads."""

    heads: DeltaHeads = SMALL_HEADS
    taps: int = 4

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        keys, group = self.H * self.heads.N, self.heads.group
        x, shape = self.random(p, rng, (2 + group) * keys), ((2 + group) * keys, 1, self.taps)
        weight, dweight = (p.runtime.tensor(spread(rng, shape), FLOAT32) for _ in range(2))
        inputs = x, weight, positions, self.heads
        gpu.short_conv_forward(p, *inputs)
        p.phase = "backward"
        dq, dk, dv = (self.random(p, rng, width) for width in (keys, keys, group * keys))
        gpu.short_conv_backward(p, dq, dk, dv, *inputs, dweight, accumulate=True)


class ShortConv(OpSubject):
    dout = "dq"

    def strategy(self, draw: Draw) -> Inputs:
        heads = DeltaHeads(draw.choice(HEAD_SIZES), draw.size(3))
        positions, keys = draw.positions(draw.size(2), draw.size(40, 5), 5), heads.N * draw.size(3)
        rows, C, taps = positions.size, (2 + heads.group) * keys, draw.choice(gpu.TAPS)
        widths = {"x": C, "dq": keys, "dk": keys, "dv": heads.group * keys}
        x = {name: draw.values(rows, width) for name, width in widths.items()}
        x |= {name: draw.values(C, 1, taps) for name in ("weight", "dweight")[: draw.size(2)]}
        return x | heads._asdict() | {"positions": positions, "accumulate": draw.one_in(3)}

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        x = {name: make.rows(C) for name in ("dq", "dk", "dv")} | {"x": make.rows(3 * C)}
        weights = {name: make.fixed(3 * C, 1, 4) for name in ("weight", "dweight")}
        return [x | weights | DeltaHeads(64)._asdict() | {"accumulate": False}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        inputs = up.real("x"), up.float32("weight"), up.positions(), DeltaHeads(x["N"], x["group"])
        gpu.short_conv_forward(p, *inputs)
        p.phase = "backward"
        dq, dk, dv = map(up.real, ("dq", "dk", "dv"))
        gpu.short_conv_backward(p, dq, dk, dv, *inputs, up.float32("dweight"), x["accumulate"])


class CachedConv(DecodingSubject):
    def inputs(
        self, rng: Generator, values: Values, stretches: Sequence[Stretch], taps: int, N: int = 32
    ) -> Inputs:
        x, C = places(rng, stretches), 4 * N
        x |= {"x": values(x["slots"].size, C), "past": values(len(stretches) + 1, taps - 1, C)}
        return {**x, "weight": spread(rng, (C, 1, taps)), **DeltaHeads(N, 2)._asdict()}

    def strategy(self, draw: Draw) -> Inputs:
        stretches, taps = draw_stretches(draw, draw.size(6), 5), draw.choice(gpu.TAPS)
        return self.inputs(draw.rng, draw.values, stretches, taps, draw.choice(HEAD_SIZES))

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        x = {"x": make.rows(3 * C), "past": make.rows(3, 3 * C), "weight": make.fixed(3 * C, 1, 4)}
        return [{**x, **example_places(make), **DeltaHeads(64)._asdict()}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        where, heads = upload_places(up, len(x["past"])), DeltaHeads(x["N"], x["group"])
        gpu.short_conv_cached(p, up.real("x"), up.float32("weight"), where, heads, up.real("past"))

    def differences(self, x: Inputs) -> list[Check]:
        return []  # the file's backward is not this op's


CACHED = CachedConv()
CASES = [
    # Documents of 1, 2 and 3 tokens, and starts on, before and after a block's first row.
    ConvCase("conv", B=2, T=23, H=3, documents=((1, 3, 6, 10, 14), (3, 22)), magnitude=3),
    ConvCase("conv-huge", B=1, T=9, heads=DeltaHeads(128, 2), magnitude=HUGE),
    ConvCase("conv-faint", B=1, T=9, heads=DeltaHeads(64, 3), taps=2, magnitude=2e-4),  # ε counts
    CACHED.case("conv-carried", stretches=((0, 6), (1, 2), (9, 1), (4, 0), (5, 4)), taps=4),
    CACHED.case("conv-step", stretches=STEP_ROWS, taps=3),
    CACHED.case("conv-carried-huge", HUGE, stretches=((9, 260),), taps=2),
]
SUBJECTS = {"short-conv": ShortConv(), "cached-conv": CACHED}

bug = partial(Bug.of, file="kernels/short_conv.cu", case="conv", op="short_conv_forward")
BUGS = [
    bug("conv-values-normalised", Kind.FORMULA, "if (conv.has_norms) y *= conv.inverse_length(y);",
        "y *= rsqrtf(head_sum(y * y) + EPS);", after="token.position).y();",
        only="short_conv_forward.v"),
    bug("conv-past-shifted", Kind.INDEX, "count - (TAPS - 1) + i;", "count - 1 - i;",
        case="conv-carried", op="short_conv_cached", only="short_conv_cached.past"),
    bug("conv-crosses-documents", Kind.MASK, "if (position >= back) total", "total"),
    bug("conv-counts-halo-twice", Kind.TAIL, "|| row >= block.end", "", op="short_conv_backward",
        only="short_conv_backward.dweight"),
    bug("conv-forgets-past", Kind.CARRY, "slot < 0 ? Vec{}", "slot < 9 ? Vec{}",
        case="conv-carried", op="short_conv_cached"),
]  # fmt: skip
