"""Checks of the half of LoRA's backward pass that reads dy."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import lora as gpu
from gradgate.gpu.ops.hopper_matmul import RUN
from gradgate.gpu.ops.lora import RANKS
from gradgate.gpu.tensor import FLOAT32, Tensor
from gradgate.oracle.ops.linear import linear_backward, linear_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.compare.metric import Check
from gradgate.parity.samples import HUGE, spread
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.differences import Arrays, check_slopes
from gradgate.parity.spec.reference import Expected, added, expected, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Far, Inputs, Maker, OpSubject, Uploads

WIDENED_ROWS = 128  # of dy, to float64 at a time


@reference(dict.fromkeys(("dy", "lora_x", "out"), "S _"), as_stored=True, sums=("db",))
def lora_backward(
    dy: Array, lora_x: Array, b: Array, widths: list[int], scale: float, db: Array, accumulate: bool
) -> Expected:
    edges, dlora_x, change = np.cumsum(widths)[:-1], np.empty(lora_x.shape), np.zeros(b.shape)
    bs = np.split(b.astype(np.float64), edges)
    for first in range(0, len(dy), WIDENED_ROWS):
        rows = slice(first, first + WIDENED_ROWS)
        dys = np.hsplit(dy[rows].astype(np.float64), edges)
        lora_xs = np.hsplit(lora_x[rows].astype(np.float64), len(widths))
        dlora_xs, dbs = zip(*map(linear_backward, dys, lora_xs, bs), strict=True)
        dlora_x[rows] = scale * np.hstack(dlora_xs)
        change += scale * np.vstack(dbs)
    return {"out": dlora_x, "db": added(db, change, accumulate)}


@dataclass(frozen=True)
class LoraCase(OpCase):
    """The backward pass of three adapters, at each rank that the kernel takes."""

    widths: tuple[int, ...] = (520, 8, 264)

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        n, widths = sum(self.widths), list(self.widths)
        p.phase, dy = "backward", self.random(p, rng, n)
        for rank in RANKS:
            lora_x = self.random(p, rng, rank * len(widths))
            b = p.runtime.tensor(spread(rng, (n, rank)), p.real)
            size = self.magnitude**2 * self.T**0.5  # like what is added to it
            db = p.runtime.tensor(spread(rng, (n, rank), size), FLOAT32)
            gpu.lora_backward(p, dy, lora_x, b, widths, 0.75, db, accumulate=rank > RANKS[0])


class LoraBackward(OpSubject):
    far = Far(processors=2**15 - 1)  # since their number decides the grid's second axis

    def strategy(self, draw: Draw) -> Inputs:
        m, rank = draw.size(270, 16, 64), draw.choice(RANKS)
        widths = [draw.size(530, 128, 256, 512, step=RUN) for _ in range(draw.size(3))]
        n = sum(widths)
        x = {name: draw.values(n, rank) for name in ("b", "db")}
        x |= {"dy": draw.values(m, n), "narrow": draw.values(m, rank * len(widths))}
        scale = draw.choice((1.0, 2.0, 3**-0.5))
        return x | {"widths": np.array(widths), "scale": scale, "accumulate": draw.one_in(2)}

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        x = {name: make.fixed(2 * C, 16) for name in ("b", "db")}
        x |= {"dy": make.rows(2 * C), "narrow": make.rows(32), "widths": np.array([C, C])}
        return [x | {"scale": 2.0, "accumulate": True}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        dy, lora_x, b = map(up.real, ("dy", "narrow", "b"))
        widths = x["widths"].tolist()
        gpu.lora_backward(p, dy, lora_x, b, widths, x["scale"], up.float32("db"), x["accumulate"])

    def differences(self, x: Inputs) -> list[Check]:
        def terms(inputs: Arrays) -> Array:
            bs = np.split(inputs["b"], np.cumsum(x["widths"])[:-1])
            outputs = map(linear_forward, np.hsplit(inputs["narrow"], len(bs)), bs)
            return x["scale"] * np.hstack(list(outputs)) * x["dy"]

        d = expected("lora_backward", {**x, "accumulate": False})
        return check_slopes(terms, x, {"narrow": d["out"], "b": d["db"]})


CASES = [
    LoraCase("lora-backward", B=1, T=149, hopper=False, processors=6),
    LoraCase("lora-huge", B=1, T=321, widths=(72,), magnitude=HUGE),
    LoraCase("lora-wide", B=1, T=3, widths=(16_512, 16_512)),  # over 256 blocks in `strict`
]
SUBJECTS = {"lora-backward": LoraBackward()}

bug = partial(Bug.of, file="kernels/lora.cu", case="lora-backward", op="lora_backward")
BUGS = [
    bug("lora-dy-not-turned", Kind.TRANSPOSE, "shared.dy[half].tile_t(", "shared.dy[half].tile(",
        check="lora_backward.db"),
    bug("lora-last-strip-dropped", Kind.SHORT, "own.blocks(), m)", "1, m)",
        check="lora_backward.out"),
    bug("lora-half-barrier", Kind.BARRIER, "__syncthreads();", ""),
]  # fmt: skip
