"""Checks of SwiGLU."""

from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import get_args

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import swiglu as gpu
from gradgate.gpu.ops.embedding import embedding_backward, embedding_forward
from gradgate.gpu.tensor import FLOAT32, INT32, Tensor
from gradgate.oracle.ops import swiglu
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.layers import HEAD_SIZE, Activation
from gradgate.parity.samples import HUGE, spread, uniform
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.reference import Expected, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, OpSubject, Uploads

ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)

AXIS_NAMES = {"gate_up": ("tokens", "gate|up"), "*": ("tokens", "channel")}


@reference({"*": "S _"})
def swiglu_forward(gate_up: Array, activation: Activation | None) -> Expected:
    gate, up = np.hsplit(gate_up, 2)
    return {"out": swiglu.swiglu_forward(gate, up, activation or "silu")}


@reference({"*": "S _"})
def swiglu_backward(
    dy: Array, gate_up: Array, y: Array | None, activation: Activation | None
) -> Expected:
    gate, up = np.hsplit(gate_up, 2)
    halves = gate, up, activation or "silu"
    again = {} if y is None else {"y": swiglu.swiglu_forward(*halves)}
    return {"gate_up": np.hstack(swiglu.swiglu_backward(dy, *halves))} | again


@dataclass(frozen=True)
class WideCase(OpCase):
    """SwiGLU and the embedding on rows too wide for one block or one loop iteration."""

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        rows, C, V = self.B * self.T, self.H * HEAD_SIZE, 3

        random = partial(self.random, p, rng)
        ids, gate_up = p.runtime.tensor(rng.integers(V, size=rows), INT32), random(2 * C)
        embedding_forward(p, ids, p.runtime.tensor(spread(rng, (V, C)), p.real))
        gpu.swiglu_forward(p, gate_up)
        p.phase = "backward"
        gpu.swiglu_backward(p, random(C), gate_up, p.empty(rows, C))
        embedding_backward(p, random(C), ids, p.empty(V, C, dtype=FLOAT32), accumulate=False)


@dataclass(frozen=True)
class SaturatedCase(OpCase):
    """SwiGLU with gates in each of these ranges, on rows of whole runs and on others."""

    gates: tuple[tuple[float, float], ...] = ((-100, 100), (-80, -40), (-HUGE, HUGE))
    activation: Activation = "silu"

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        for gates, F in product(self.gates, (72, 70)):
            shape = self.B * self.T, F
            halves = uniform(rng, shape, *gates), spread(rng, shape, self.magnitude)
            p.phase, gate_up = "forward", self.upload(p, np.hstack(halves))
            gpu.swiglu_forward(p, gate_up, self.activation)
            p.phase = "backward"
            gpu.swiglu_backward(
                p,
                self.random(p, rng, F),
                gate_up,
                None if F % 8 else p.empty(*shape),
                self.activation,
            )


class Swiglu(OpSubject):
    dinput = "gate_up"

    def strategy(self, draw: Draw) -> Inputs:
        rows, F = draw.size(9), draw.size(2100, 8, 128, 1024, step=draw.choice((1, 8)))
        gate, up = (draw.values(rows, F, odds=3) for _ in range(2))
        x = {"gate_up": np.hstack([gate, up]), "dy": draw.values(rows, F)}
        return x | {"writes_y": draw.one_in(2), "activation": draw.choice(ACTIVATIONS)}

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        return [{"gate_up": make.rows(2 * C), "dy": make.rows(C), "writes_y": True}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        gate_up, dy = up.real("gate_up"), up.real("dy")
        gpu.swiglu_forward(p, gate_up, activation := x.get("activation", "silu"))
        p.phase = "backward"
        y = p.empty(*dy.shape) if x.get("writes_y") else None
        gpu.swiglu_backward(p, dy, gate_up, y, activation)


CASES = [
    WideCase("rows-wide", B=1, T=5, H=18),
    SaturatedCase("swiglu-saturated", B=1, T=259, magnitude=HUGE),
    SaturatedCase(
        "geglu", B=1, T=9, gates=((-4, 4), (-9, -6), (-HUGE, HUGE)), activation="gelu_tanh"
    ),
    SaturatedCase("sigmoid-gate", B=1, T=9, gates=((-100, 100), (20, 40)), activation="sigmoid"),
]
SUBJECTS = {"swiglu": Swiglu()}

bug = partial(Bug.of, file="kernels/swiglu.cu", case="rows-wide", op="swiglu_forward")
BUGS = [
    bug("swiglu-write-past-row", Kind.TAIL, "x, first < F);", "x, true);", check="launch"),
    bug("swiglu-up-is-gate", Kind.INDEX, "gate_up, 1, 2));", "gate_up, 0, 2));",
        before="own.write"),
    bug("swiglu-y-from-gradients", Kind.STALE, "swiglu.y());",
        "Swiglu<WIDTH>(own.read(gate_up, 0, 2), own.read(gate_up, 1, 2)).y());",
        after="y_codes) own.write(Output<Y_FORMS>{{y}, y_codes, y_scales, gridDim.x}, 0, 1,",
        op="swiglu_backward", only="swiglu_backward.y"),
    bug("swiglu-slope", Kind.FORMULA, "(1 - open)", "open", file="kernels/swiglu.cuh",
        op="swiglu_backward", check="swiglu_backward.gate_up"),
    bug("swiglu-gate-clamped", Kind.NUMERICS, "gate(gate), up(up)",
        "gate(map(gate, [](float e) { return fminf(fmaxf(e, -30), 30); })), up(up)",
        file="kernels/swiglu.cuh", case="swiglu-saturated"),
    bug("grid-one-block-wide", Kind.SHORT, "rows, ceil_div(F, width * THREADS)", "rows, 1",
        file="ops/swiglu.py"),
]  # fmt: skip
