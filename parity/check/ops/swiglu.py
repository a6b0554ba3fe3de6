"""SwiGLU: silu(gate) · up."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.random import Generator

from gradgate.oracle.ops.activations import sigmoid_forward
from gradgate.oracle.ops.swiglu import swiglu_backward, swiglu_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.check.dtypes import Dtype, huge
from gradgate.parity.check.op import HUGE, PLAIN, TINY, Case, Op, Problem, Sizes, Table
from gradgate.parity.check.ops.rms_norm import RmsNorm
from gradgate.parity.spec.rounding import Rounding

SATURATED, CLOSED, ZEROS = "gates up to ±120", "closed gates", "zero gates"


@dataclass(frozen=True)
class Swiglu(Op):
    signature = "fn(gate, up) -> y"
    least: ClassVar = RmsNorm.least
    table: ClassVar[Table] = [
        *(row for row in RmsNorm.table if row[1] == PLAIN),
        ((2, 19, 96), HUGE),
        ((2, 20, 70), TINY),
        ((2, 21, 64), ZEROS),
        ((2, 22, 200), SATURATED),
        ((2, 23, 80), CLOSED),
    ]
    real: ClassVar[Sizes] = [(1, 4096, 14336)]
    periods: ClassVar = RmsNorm.periods

    def axes(self, tensor: str) -> tuple[str, ...]:
        return "batch", "token", "channel"

    def draw(self, case: Case, rng: Generator, dtype: Dtype) -> Problem:
        gate, up, dy = rng.standard_normal((3, *case.sizes.values()))
        gate *= 2
        if case.values == HUGE:
            gate, up = gate * huge(dtype), up * huge(dtype)
        elif case.values == TINY:
            gate, dy = gate / huge(dtype), dy / huge(dtype)
        elif case.values == ZEROS:
            gate[..., ::3] = 0
        elif case.values == SATURATED:  # where exp leaves float32's range
            gate = rng.uniform(-120, 120, gate.shape)
        elif case.values == CLOSED:  # so that open gates do not dwarf them
            gate = rng.uniform(-12, -5, gate.shape)
        return Problem({"gate": gate, "up": up}, {"y": dy})

    def oracle(self, problem: Problem, rounding: Rounding | None = None) -> dict[str, Array]:
        """Eager code stores the sigmoid, silu and silu's gradient."""
        (gate, up), dy = problem.inputs.values(), problem.upstream["y"]
        if not rounding:
            dgate, dup = swiglu_backward(dy, gate, up)
            return {"y": swiglu_forward(gate, up), "dgate": dgate, "dup": dup}
        # On a shifted grid 1 is not exact, as it is on every real one.
        sigmoid = np.where((s := sigmoid_forward(gate)) > 1 - 2**-12, s, rounding(s))
        silu, dsilu = rounding(gate * sigmoid), rounding(dy * up)
        dgate = rounding(dsilu * sigmoid) + rounding(dsilu * gate * sigmoid * (1 - sigmoid))
        return {"y": silu * up, "dgate": dgate, "dup": dy * silu}
