"""Checks of moving states between slots and rows, and of filling the padding."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import slots as gpu
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.compare import bounds
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.decoding import (
    DecodingSubject,
    Stretch,
    Values,
    draw_stretches,
    example_places,
    places,
    states_of,
    with_states,
)
from gradgate.parity.spec.reference import Expected, Versus, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, LastRow, Maker, Uploads

AXIS_NAMES = {"x": ("tokens", "channel")}


@reference({})
def gather_states(states: Array, slots: Array) -> Expected:
    return {"out": Versus(states_of(states, np.ones_like(slots), slots), bounds.COPY)}


@reference({})
def scatter_states(batch: Array, slots: Array, states: Array) -> Expected:
    return {"states": Versus(with_states(states, slots, batch), bounds.COPY)}


@reference({})
def fill_padding(x: Array, slots: Array, value: float) -> Expected:
    return {"x": np.where(slots.reshape(-1, 1) < 0, value, x)}


class Slots(DecodingSubject):
    def inputs(
        self, rng: Generator, values: Values, stretches: Sequence[Stretch], size: int, C: int
    ) -> Inputs:
        slots, B = places(rng, stretches)["slots"], len(stretches)
        x = {"states": values(B + 1, size), "batch": values(B, size), "x": values(slots.size, C)}
        return x | {"slots": slots}

    def strategy(self, draw: Draw) -> Inputs:
        sizes = draw.size(3000, 1024, step=4), draw.size(200, 64)
        return self.inputs(draw.rng, draw.values, draw_stretches(draw, draw.size(4)), *sizes)

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        x = {name: make.rows(C) for name in ("states", "batch", "x")}
        slots = np.where(np.arange(make.T) == 1, -1, make.last_tokens).view(LastRow)
        return [{**x, **example_places(make), "slots": slots[:, None]}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        states, slots = up.float32("states"), up.indices("slots", len(x["states"]), least=-1)
        gpu.gather_states(p, states, slots)
        gpu.scatter_states(p, up.float32("batch"), slots, states)
        gpu.fill_padding(p, up.real("x"), slots, -2.0)


SUBJECTS = {"slots": (SLOTS := Slots())}
CASES = [SLOTS.case("slots", 40, stretches=((0, 20), (5, 0), (0, 1), (2, 2)), size=66_004, C=70)]

bug = partial(Bug.of, file="kernels/slots.cu", case="slots")
BUGS = [
    bug("gather-from-the-row", Kind.INDEX, "load<4>(states + slot * size + i)",
        "load<4>(states + row * size + i)", op="gather_states"),
    bug("scatter-into-the-row", Kind.INDEX, "store(states + slot * size + i",
        "store(states + row * size + i", op="scatter_states"),
    bug("padding-half-filled", Kind.SHORT, "c += all_threads()", "c += C", op="fill_padding"),
]  # fmt: skip
