"""RWKV-7's recurrence."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.random import Generator

from gradgate.oracle.ops.unit_length import unit_length_forward
from gradgate.oracle.ops.wkv import wkv_backward, wkv_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.check.dtypes import Dtype, huge
from gradgate.parity.check.op import HUGE, PLAIN, TINY, Case, Problem, Sizes, Table
from gradgate.parity.check.sequence_op import ZERO_KEYS, SequenceOp, draw_zeroed, uncancelled
from gradgate.parity.ops.wkv_rounded import ChunkedWkv
from gradgate.parity.spec.rounding import Rounding

STRONG, WEAK = "strongest decay, then weakest", "weakest decay"
STRONGEST_W, WEAKEST_W = -0.5, -12


@dataclass(frozen=True)
class Wkv7(SequenceOp):
    state: bool = False

    table: ClassVar[Table] = [
        ((3, 1, 4, 64), PLAIN),
        ((3, 2, 6, 32), PLAIN),
        ((2, 7, 3, 16), PLAIN),
        ((2, 15, 3, 64), PLAIN),
        ((3, 16, 2, 32), PLAIN),
        ((1, 17, 2, 128), PLAIN),
        ((3, 31, 1, 20), PLAIN),
        ((1, 32, 3, 64), PLAIN),
        ((2, 33, 3, 16), PLAIN),
        ((1, 48, 4, 20), PLAIN),
        ((1, 63, 2, 32), PLAIN),
        ((2, 64, 3, 16), PLAIN),
        ((2, 65, 1, 64), PLAIN),
        ((1, 127, 2, 16), PLAIN),
        ((2, 128, 1, 32), PLAIN),
        ((1, 129, 2, 64), PLAIN),
        ((2, 40, 3, 32), HUGE),
        ((2, 48, 3, 32), TINY),
        ((2, 50, 2, 16), ZERO_KEYS),
        ((1, 160, 2, 32), WEAK),
        ((1, 293, 2, 32), STRONG),
    ]
    real: ClassVar[Sizes] = [(2, 2048, 32, 64)]

    @property
    def signature(self) -> str:
        extras = ", state" * self.state + ", positions" * self.documents
        return f"fn(r, w, k, v, a, b{extras}) -> {'(y, final_state)' if self.state else 'y'}"

    def axes(self, tensor: str) -> tuple[str, ...]:
        state = "batch", "head", "value channel", "key channel"
        return state if tensor.endswith("state") else super().axes(tensor)

    def draw(self, case: Case, rng: Generator, dtype: Dtype) -> Problem:
        """Draw inputs like a model's: `a` has unit length, and `b` points against it."""
        B, T, H, N = shape = tuple(case.sizes.values())
        r, k, v, dy, key = rng.standard_normal((5, *shape))
        state, dfinal = rng.standard_normal((2, B, H, N, N))
        w, a = rng.uniform(-6, STRONGEST_W, shape), -unit_length_forward(key)
        b = -a * rng.random(shape)
        if case.values == STRONG:
            w[:, : T - T // 8], w[:, T - T // 8 :] = STRONGEST_W, WEAKEST_W
        elif case.values == WEAK:
            w[:] = WEAKEST_W
        elif case.values in (HUGE, TINY):
            factor = huge(dtype) if case.values == HUGE else 1 / huge(dtype)
            v, state, dy, dfinal = (x * factor for x in (v, state, dy, dfinal))
        elif case.values == ZERO_KEYS:
            zeroed = draw_zeroed(rng, T)
            k[:, zeroed], a[:, zeroed], b[:, zeroed] = 0, 0, 0
        positions = self._positions(rng, B, T)
        inputs, upstream = {"r": r, "w": w, "k": k, "v": v, "a": a, "b": b}, {"y": dy}
        if self.state:
            inputs["state"], upstream["final_state"] = state, dfinal
        return Problem(
            inputs,
            upstream,
            {"positions": positions} if self.documents else {},
            zeros=("dw", "da", "db") if T == 1 and not self.state else (),
            oracle_only={"positions": positions},
            ranges={"w": (WEAKEST_W, STRONGEST_W)},
            wide=("state",),
        )

    def oracle(self, problem: Problem, rounding: Rounding | None = None) -> dict[str, Array]:
        r, w, k, v, a, b = (problem.inputs[name] for name in "rwkvab")
        B, _, H, N = r.shape
        empty, positions = np.zeros((B, H, N, N)), problem.oracle_only["positions"]
        state, dy = problem.inputs.get("state", empty), problem.upstream["y"]
        dfinal = problem.upstream.get("final_state", empty)
        if rounding:
            w = np.log(rounding(np.exp(w)))  # a kernel may be given the log-decay, in the dtype
            chunked = ChunkedWkv(r, w, k, v, a, b, positions, rounding)
            y, final = chunked.forward(state)
            dr, dw, dk, dv, da, db, dstate = chunked.backward(dy, dfinal)
            residue = uncancelled([r * dr, a * da, -k * dk, -b * db], rounding)
            grads = [dr, rounding(dw - np.exp(w) * residue), dk, dv, da, db, dstate]
        else:
            y, states = wkv_forward(r, w, k, v, a, b, state, positions)
            final = states[-1]
            grads = list(wkv_backward(dy, dfinal, states, r, w, k, v, a, b, positions))
        outputs = dict(zip(problem.upstream, (y, final), strict=False))
        return outputs | dict(zip(problem.gradients, grads, strict=False))

    def elements(self, sizes: Mapping[str, int]) -> int:
        return super().elements(sizes) * sizes["N"]
