"""Checks of RWKV's fused time-mix for one token of each sequence."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import wkv_step as gpu
from gradgate.gpu.ops.gated_wkv import VECTORS, Projections
from gradgate.gpu.ops.spans import N
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.ops.gated_wkv import gated_wkv_forward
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

AXES = {"positions": "", "slots": "", "states": "_ H _ _", "initial": "_ H _ _", "*": "_ HN"}
AXIS_NAMES = {"states": ("slot", "head", "value channel", "key channel"), "*": ("tokens", "heads")}


@reference(AXES)
def wkv_step(
    r: Array,
    raw_k: Array,
    raw_w: Array,
    raw_a: Array,
    raw_v: Array,
    g: Array,
    v_first: Array | None,
    v_gate: Array,
    vectors: Array,
    positions: Array,
    slots: Array,
    states: Array,
    initial: Array | None,
) -> Expected:
    before = states_of(states, positions, slots, 0 if initial is None else initial)
    x = r, raw_k, raw_w, raw_a, raw_v, g, v_first, v_gate
    whole = gated_wkv_forward(*x, vectors, positions, False, before, before, learnt=True)
    return {"out": whole["out"], "states": with_states(states, slots, np.asarray(whole["after"]))}


class WkvStep(DecodingSubject):
    def inputs(
        self,
        rng: Generator,
        values: Values,
        stretches: Sequence[Stretch],
        H: int = 1,
        first: bool = True,
        learnt: bool = False,
        keys: float = 1,
        past: float = 1,
        gain: float = 1,
    ) -> Inputs:
        """The keys are times `keys`, the states `past`, and the norm's weight and bias `gain`."""
        B, names = len(stretches), Projections._fields[: 6 if first else None]
        x = places(rng, stretches) | {name: values(B, H * N) for name in names}
        x |= {"initial": past * values(1, H, N, N)} if learnt else {}
        x |= {"vectors": spread(rng, (len(VECTORS) - first, H * N)), "raw_k": keys * x["raw_k"]}
        x["vectors"][:2] *= gain
        return x | {"states": past * values(B + 1, H, N, N)}

    def strategy(self, draw: Draw) -> Inputs:
        sizes = draw_stretches(draw, 1), draw.size(3), draw.one_in(3), draw.one_in(3)
        return self.inputs(draw.rng, draw.values, *sizes)

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        x = {name: make.rows(C) for name in Projections._fields}
        own = {"vectors": make.fixed(len(VECTORS), C), "states": make.rows(C // N, N, N)}
        return [{**x, **own, **example_places(make)}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        projections = Projections(*map(up.real, Projections._fields))
        where, states = upload_places(up, len(x["states"])), up.float32("states")
        gpu.wkv_step(p, projections, up.float32("vectors"), where, states, up.float32("initial"))


SUBJECTS = {"wkv-step": (STEP := WkvStep())}
CASES = [
    STEP.case("wkv-step", stretches=STEP_ROWS, H=3, first=False, learnt=True),
    STEP.case("wkv-step-huge", HUGE, stretches=STEP_ROWS),
    STEP.case("wkv-step-faint", stretches=STEP_ROWS, keys=1e-3, past=1e-3),
    STEP.case("wkv-step-short-keys", stretches=STEP_ROWS, keys=1e-13),  # their norm's ε counts
    STEP.case("wkv-step-huge-keys", stretches=STEP_ROWS, keys=HUGE, past=HUGE),
    STEP.case("wkv-step-huge-states", stretches=STEP_ROWS, past=HUGE, gain=100),
]

bug = partial(Bug.of, file="kernels/wkv_step.cu", case="wkv-step", op="wkv_step")
BUGS = [
    bug("step-keeps-an-old-state", Kind.STALE, "positions[row] ? states : initial", "states"),
    bug("step-without-bonus", Kind.TERM, "(normed + bonus) *", "normed *", only="wkv_step.out"),
    bug("wkv-step-barrier", Kind.BARRIER, "__syncthreads();", ""),
]  # fmt: skip
