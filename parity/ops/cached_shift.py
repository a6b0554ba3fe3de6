"""Checks of LayerNorm and the token shifts on a decoder's rows."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import cached_shift as gpu
from gradgate.oracle.ops.layer_norm import layer_norm_forward
from gradgate.oracle.ops.token_shift import token_shift_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.samples import HUGE, spread
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.decoding import (
    STEP_ROWS,
    DecodingSubject,
    Stretch,
    Values,
    draw_stretches,
    example_places,
    places,
    states_of,
    upload_places,
    with_states,
)
from gradgate.parity.spec.reference import Expected, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, Uploads

AXIS_NAMES = {"last": ("slot", "channel"), "*": ("tokens", "channel")}


@reference({"out": "K _ _"})
def cached_shift(x: Array, positions: Array, slots: Array, vectors: Array, last: Array) -> Expected:
    weight, bias, *mixes = vectors
    normed = layer_norm_forward(x, weight, bias).reshape(*slots.shape, -1)
    before, ends = states_of(last, positions, slots)[:, None], (slots >= 0).sum(axis=1) - 1
    shifted = [token_shift_forward(normed, mix, positions, before) for mix in mixes]
    after = with_states(last, slots, normed[np.arange(len(slots)), ends])
    return {"out": np.stack(shifted).reshape(-1, *x.shape), "last": after}


class CachedShift(DecodingSubject):
    def inputs(
        self,
        rng: Generator,
        values: Values,
        stretches: Sequence[Stretch],
        C: int,
        shifts: int,
        gain: float = 1,
    ) -> Inputs:
        """The norm's weight and bias are times `gain`."""
        x = places(rng, stretches)
        x |= {"vectors": spread(rng, (2 + shifts, C)), "last": spread(rng, (len(stretches) + 1, C))}
        x["vectors"][:2] *= gain
        return x | {"x": values(x["slots"].size, C)}

    def strategy(self, draw: Draw) -> Inputs:
        sizes = draw.size(1100, 128, 256, step=8), draw.choice((1, 6))
        return self.inputs(draw.rng, draw.values, draw_stretches(draw, draw.size(6)), *sizes)

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        x = {"x": make.rows(C), "last": make.rows(C), "vectors": make.fixed(3, C)}
        return [{**x, **example_places(make)}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        where = upload_places(up, len(x["last"]))
        gpu.cached_shift(p, up.real("x"), where, up.float32("vectors"), up.float32("last"))


SUBJECTS = {"cached-shift": (SHIFT := CachedShift())}
CASES = [
    SHIFT.case("cached-shift", 3e-3, stretches=((0, 5), (1, 2), (7, 0), (3, 1)), C=264, shifts=6),
    SHIFT.case("cached-shift-step", HUGE, stretches=STEP_ROWS, C=4096, shifts=1),
    SHIFT.case("cached-shift-pair", stretches=((3, 2),), C=8, shifts=1),
    SHIFT.case("cached-shift-long", stretches=((9, 260),), C=8, shifts=1, gain=100),
]

bug = partial(Bug.of, file="kernels/cached_shift.cu", case="cached-shift", op="cached_shift")
BUGS = [
    bug("shift-from-an-old-sequence", Kind.STALE, "&& position > 0", ""),
    bug("padding-counted", Kind.MASK, "slots[t] >= 0", "slots[t] >= -1", file="kernels/slots.cuh",
        only="cached_shift.last"),
]  # fmt: skip
