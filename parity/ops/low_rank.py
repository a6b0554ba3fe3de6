"""Checks of the time mix's low-rank projections in a decoding step."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import low_rank as gpu
from gradgate.oracle.blocks.time_mix import ACTIVATIONS
from gradgate.oracle.ops.low_rank import low_rank_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.layers import SHIFTS
from gradgate.parity.samples import HUGE, spread
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.decoding import DecodingSubject, Values
from gradgate.parity.spec.reference import Expected, reference
from gradgate.parity.spec.rounding import Rounding, exact
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, Uploads

AXIS_NAMES = {"*": ("tokens", "channel")}


@reference({"out": "K _ _"})
def low_rank_step(
    shifted: Array,
    w1: Array,
    w2: Array,
    a1: Array,
    a2: Array,
    g1: Array,
    g2: Array,
    v1: Array | None,
    v2: Array,
    rounding: Rounding | None = None,
) -> Expected:
    pairs = {"w": (w1, w2), "a": (a1, a2), "g": (g1, g2)} | ({} if v1 is None else {"v": (v1, v2)})
    results = []
    for c, (down, up) in pairs.items():
        _, hidden = low_rank_forward(shifted[SHIFTS.index(c)], down, up, ACTIVATIONS[c])
        results.append((rounding or exact)(hidden) @ up)
    return {"out": np.stack(results)}


class LowRank(DecodingSubject):
    far = None  # its rows do not grow

    def inputs(
        self, rng: Generator, values: Values, m: int, C: int, ranks: Sequence[int]
    ) -> Inputs:
        x = {"shifted": values(len(SHIFTS), m, C)}
        for c, rank in zip(gpu.LETTERS, ranks, strict=False):
            x |= {f"{c}1": spread(rng, (C, rank), C**-0.5), f"{c}2": spread(rng, (rank, C))}
        return x

    def strategy(self, draw: Draw) -> Inputs:
        ranks = [draw.size(72, step=gpu.RUN) for _ in range(2 + draw.size(2))]
        C = draw.size(600, 64, 256, step=gpu.RUN)
        return self.inputs(draw.rng, draw.values, draw.size(70, 8, 32), C, ranks)

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        shapes = {"1": (C, 8), "2": (8, C)}
        matrices = {name: make.fixed(*shapes[name[1]]) for name in gpu.LowRanks._fields}
        return [matrices | {"shifted": make.fixed(len(SHIFTS), 2, C)}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        gpu.low_rank_step(p, up.real("shifted"), gpu.LowRanks(*map(up.real, gpu.LowRanks._fields)))


SUBJECTS = {"low-rank": (LOW := LowRank())}
CASES = [
    LOW.case("low-rank", m=43, C=136, ranks=(24, 16, 264, 8)),
    LOW.case("low-rank-wide", HUGE, m=8, C=2056, ranks=(8, 16, 8)),
]

bug = partial(Bug.of, file="kernels/low_rank.cu", case="low-rank", op="low_rank_step")
BUGS = [
    bug("low-rank-shifts-swapped", Kind.INDEX, "of_letter(3, 4, 5, 2)", "of_letter(3, 4, 2, 5)"),
    bug("low-rank-one-hidden", Kind.INDEX, "x = hidden + blockIdx.y * m * widest", "x = hidden"),
    bug("low-rank-barrier", Kind.BARRIER, "__syncthreads();", ""),
]  # fmt: skip
