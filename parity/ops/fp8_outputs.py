"""Checks of the ops that also write their results in FP8, for the matmul that follows.

Their references know only values. The gate decodes the codes, and allows for their rounding.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.cross_entropy import cross_entropy
from gradgate.gpu.ops.fp8 import Forms
from gradgate.gpu.ops.rms_norm import rms_norm_backward, rms_norm_forward
from gradgate.gpu.ops.swiglu import swiglu_backward, swiglu_forward
from gradgate.gpu.tensor import Tensor
from gradgate.oracle.spec.fp8 import BLOCK
from gradgate.parity.compare.metric import Check
from gradgate.parity.ops.rms_norm import RmsNorm
from gradgate.parity.ops.swiglu import Swiglu
from gradgate.parity.samples import HUGE, spread
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, LastRow, Maker, OpSubject, Uploads

EPS = 1e-6


class Fp8Outputs(OpSubject):
    """RMSNorm, SwiGLU and the loss on x and dy (rows,C), with results in a model's forms."""

    fp8 = True

    def strategy(self, draw: Draw) -> Inputs:
        rows, C = draw.size(9), draw.size(9 * BLOCK, step=BLOCK)
        x = {name: draw.values(rows, C, odds=3) for name in ("x", "dy")}
        x |= {"gate_up": draw.values(rows, 2 * C), "weight": draw.values(C)}
        V = C - draw.choice((0, 1, 70))
        settings = {"V": V, "targets": draw.targets(V, rows), "adapted": draw.one_in(2)}
        return x | settings | {"weights": np.array([1, 0.01])}

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        x = {"x": make.rows(BLOCK), "dy": make.rows(BLOCK), "gate_up": make.rows(2 * BLOCK)}
        loss = {"targets": np.arange(make.T).view(LastRow), "weights": np.array([1, 0]), "V": BLOCK}
        return [x | loss | {"weight": make.fixed(BLOCK), "adapted": False}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        forms, again = (Forms.BOTH, Forms.VALUES) if x["adapted"] else (Forms.CODES, Forms.CODES)
        norm, gate_up = (up.real("x"), up.float32("weight"), EPS), up.real("gate_up")
        rms_norm_forward(p, *norm, forms=forms)
        swiglu_forward(p, gate_up, forms=forms)
        p.phase, dy = "backward", up.real("dy")
        y, hidden = (p.empty(*dy.shape) for _ in range(2))
        rms_norm_backward(p, dy, None, *norm, None, False, y, forms=Forms.BOTH, y_forms=again)
        swiglu_backward(p, dy, gate_up, hidden, forms=forms, y_forms=again)
        targets = up.indices("targets", x["V"], least=-100)
        cross_entropy(p, dy, targets, up.float32("weights"), x["V"], forms=Forms.CODES)

    def differences(self, x: Inputs) -> list[Check]:
        return RmsNorm().differences({**x, "eps": EPS}) + Swiglu().differences(x)


@dataclass(frozen=True)
class OutputsCase(OpCase):
    C: int = 3 * BLOCK
    adapted: bool = False

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        rows, C, V = self.T, self.C, self.C - 5
        x = {name: spread(rng, (rows, C), self.magnitude) for name in ("x", "dy")}
        x |= {"gate_up": spread(rng, (rows, 2 * C), self.magnitude), "weight": spread(rng, (C,))}
        loss = {"V": V, "targets": rng.integers(V, size=rows), "weights": np.array([1, 0.01])}
        inputs = x | loss | {"adapted": self.adapted}
        Fp8Outputs().record(p, Uploads(p, inputs), inputs)


CASES = [
    OutputsCase("fp8-outputs", B=1, T=5, fp8=True),
    OutputsCase("fp8-outputs-huge", B=1, T=5, C=9 * BLOCK, adapted=True, magnitude=HUGE, fp8=True),
]
SUBJECTS = {"fp8-outputs": Fp8Outputs()}

bug = partial(Bug.of, file="kernels/fp8.cuh", case="fp8-outputs", op="rms_norm_forward")
BUGS = [
    bug("fp8-output-saturates", Kind.NUMERICS, "float amax = block_amax(run);",
        "float amax = 0.9f * block_amax(run);"),
    bug("fp8-output-wastes-range", Kind.NUMERICS, "float amax = block_amax(run);",
        "float amax = 2 * block_amax(run);"),
]  # fmt: skip
