"""Checks of putting a matrix into a window of a larger one, and of taking it out."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import pad as gpu
from gradgate.gpu.tensor import FLOAT32, Tensor
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.samples import HUGE, spread
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.reference import Expected, added, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, OpSubject, Uploads


@reference({})
def pad(part: Array, out: Array, top: int, left: int, scale: float) -> Expected:
    below, right = np.subtract(out.shape, part.shape) - (top, left)
    return {"out": np.pad(scale * part, ((top, below), (left, right)))}


@reference({})
def crop(whole: Array, out: Array, top: int, left: int, scale: float, accumulate: bool) -> Expected:
    height, width = out.shape
    return {"out": added(out, scale * whole[top:, left:][:height, :width], accumulate)}


@dataclass(frozen=True)
class WindowCase(OpCase):
    """An adapter's windows, each in an allocation of its own.

    In a model they are views of a flat buffer, where an overrun lands in a neighbour, not a band.
    """

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        inner, outer, corner = (self.T, 3), (self.T + 5, 8), (2, 4)
        gpu.pad(p, self.random(p, rng, inner[1]), p.empty(*outer), *corner, scale=1.5)
        p.phase = "backward"
        whole, out = (
            p.runtime.tensor(spread(rng, shape, self.magnitude), FLOAT32)
            for shape in (outer, inner)
        )
        gpu.crop(p, whole, out, *corner, scale=1.5, accumulate=True)


class Window(OpSubject):
    def strategy(self, draw: Draw) -> Inputs:
        height, width = draw.size(40, 16), draw.size(40, 16)
        top, left, below, right = (draw.size(17) - 1 for _ in range(4))
        x = {name: draw.values(height, width) for name in ("part", "out")}
        x |= {"whole": draw.values(top + height + below, left + width + right)}
        scale = draw.choice((1.0, 2.0, 3**-0.5))
        return x | {"top": top, "left": left, "scale": scale, "accumulate": draw.one_in(2)}

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        x = {"part": make.rows(C), "whole": make.rows(C + 3), "out": make.rows(C)}
        return [x | {"top": 0, "left": 2, "scale": 0.5, "accumulate": True}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        whole, window = up.float32("whole"), (x["top"], x["left"], x["scale"])
        gpu.pad(p, up.real("part"), p.empty(*whole.shape), *window)
        gpu.crop(p, whole, up.float32("out"), *window, x["accumulate"])


CASES = [WindowCase("windows", B=1, T=37), WindowCase("windows-huge", B=1, T=300, magnitude=HUGE)]
SUBJECTS = {"window": Window()}

bug = partial(Bug.of, file="kernels/pad.cu", case="windows", op="crop")
BUGS = [
    bug("pad-last-row", Kind.MASK, "i < height &&", "i < height - 1 &&", op="pad"),
    bug("crop-overwritten", Kind.OVERWRITE, "accumulate ? out[element()] + x : x", "x",
        check="crop.out"),
]  # fmt: skip
