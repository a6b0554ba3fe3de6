"""Checks of the gated delta rule for one token of each sequence."""

from collections.abc import Sequence
from functools import partial

from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import delta_step as gpu
from gradgate.gpu.ops.delta_gates import Gates
from gradgate.gpu.ops.delta_rule import HEAD_SIZES, DeltaHeads, Qkv
from gradgate.oracle.ops.attention import share_heads_forward
from gradgate.oracle.ops.delta_rule import delta_rule_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.samples import HUGE, spread, uniform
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

AXES = {"q": "_ GN", "k": "_ GN", "v": "_ HN", "out": "_ HN", "beta": "_ H1", "g": "_ H1"}
AXIS_NAMES = {"states": ("slot", "head", "value channel", "key channel"), "*": ("tokens", "heads")}


@reference(AXES | {"states": "_ H1 _ _"})
def delta_step(
    q: Array,
    k: Array,
    v: Array,
    beta: Array,
    g: Array,
    positions: Array,
    slots: Array,
    states: Array,
    N: int,
    group: int,
) -> Expected:
    q, k, v = (x.reshape(len(x), 1, -1, N) for x in (q, k, v))
    q, k = (share_heads_forward(x, group) for x in (q, k))
    before = states_of(states, positions, slots)
    y, both = delta_rule_forward(q, k, v, beta[:, None], g[:, None], before, positions)
    return {"out": y.reshape(len(y), -1), "states": with_states(states, slots, both[-1])}


class DeltaStep(DecodingSubject):
    def inputs(
        self,
        rng: Generator,
        values: Values,
        stretches: Sequence[Stretch],
        G: int,
        N: int,
        group: int,
    ) -> Inputs:
        B, H = len(stretches), G * group
        x = {name: spread(rng, (B, G * N), N**-0.5) for name in "qk"} | {"v": values(B, H * N)}
        x |= {"beta": uniform(rng, (B, H), 0, 1), "g": -(100 ** uniform(rng, (B, H), -2, 1))}
        x |= places(rng, stretches) | {"states": values(B + 1, H, N, N)}
        return {**x, "N": N, "group": group}

    def strategy(self, draw: Draw) -> Inputs:
        sizes = draw_stretches(draw, 1), draw.size(2), draw.choice(HEAD_SIZES), draw.size(3)
        return self.inputs(draw.rng, draw.values, *sizes)

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        x = {name: make.rows(C) for name in "qkv"} | {"states": make.rows(C // 64, 64, 64)}
        x |= {"beta": make.rows(C // 64, low=0), "g": make.rows(C // 64, high=0)}
        return [{**x, **example_places(make), **DeltaHeads(64)._asdict()}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        qkv, gates = Qkv(*map(up.real, "qkv")), Gates(up.float32("beta"), up.float32("g"))
        where, heads = upload_places(up, len(x["states"])), DeltaHeads(x["N"], x["group"])
        gpu.delta_step(p, qkv, gates, where, up.float32("states"), heads)


SUBJECTS = {"delta-step": (STEP := DeltaStep())}
CASES = [
    STEP.case("delta-step", stretches=STEP_ROWS, G=2, N=32, group=3),
    STEP.case("delta-step-huge", HUGE, stretches=STEP_ROWS[1:], G=1, N=128, group=2),
]

bug = partial(Bug.of, file="kernels/delta_step.cu", case="delta-step", op="delta_step")
BUGS = [
    bug("delta-step-keeps-an-old-state", Kind.STALE, "&& positions[row] > 0", ""),
    bug("delta-step-never-fades", Kind.TERM, "S[i] *= decay;", ""),
]  # fmt: skip
