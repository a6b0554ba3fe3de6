"""The gated delta rule, with the arguments and the state of flash-linear-attention's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.random import Generator

from gradgate.oracle.ops.attention import share_heads_backward, share_heads_forward
from gradgate.oracle.ops.delta_rule import delta_rule_backward, delta_rule_forward
from gradgate.oracle.ops.l2_norm import l2_norm_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.check.dtypes import Dtype, huge
from gradgate.parity.check.op import HUGE, PLAIN, TINY, Case, Problem, Sizes, Table
from gradgate.parity.check.sequence_op import ZERO_KEYS, GroupedOp, draw_zeroed, uncancelled
from gradgate.parity.ops.delta_rule_rounded import ChunkedDeltaRule
from gradgate.parity.spec.rounding import Rounding

WIPED, STRONG, WEAK = "log-decays of -100", "strong decay, then weak", "weak decay"
ALIKE = "similar keys"  # which make a chunk's triangular system hard
STRONGEST_G, STRONG_G, WEAK_G = -100, -8, -1e-3


@dataclass(frozen=True)
class GatedDeltaRule(GroupedOp):
    state: bool = False

    table: ClassVar[Table] = [
        ((3, 1, 4, 64), PLAIN),
        ((3, 2, 6, 32), PLAIN),
        ((2, 7, 6, 16), PLAIN),
        ((2, 15, 3, 64), PLAIN),
        ((3, 16, 2, 32), PLAIN),
        ((1, 17, 4, 128), PLAIN),
        ((3, 31, 1, 20), PLAIN),
        ((1, 32, 3, 64), PLAIN),
        ((2, 33, 4, 16), PLAIN),
        ((1, 48, 4, 20), PLAIN),
        ((1, 63, 2, 32), PLAIN),
        ((2, 64, 3, 16), PLAIN),
        ((2, 65, 1, 64), PLAIN),
        ((1, 127, 4, 16), PLAIN),
        ((2, 128, 1, 32), PLAIN),
        ((1, 129, 2, 64), PLAIN),
        ((2, 40, 3, 32), HUGE),
        ((2, 48, 3, 32), TINY),
        ((2, 50, 2, 16), ZERO_KEYS),
        ((2, 80, 2, 32), WIPED),
        ((1, 139, 2, 32), ALIKE),
        ((1, 160, 2, 32), STRONG),
        ((1, 293, 2, 32), WEAK),
    ]
    real: ClassVar[Sizes] = [(4, 2048, 32, 128)]
    real_group = 2  # as in Qwen3.5

    @property
    def signature(self) -> str:
        extras = ", state" * self.state + ", positions" * self.documents
        return f"fn(q, k, v, g, beta{extras}) -> {'(y, final_state)' if self.state else 'y'}"

    def axes(self, tensor: str) -> tuple[str, ...]:
        if tensor.endswith("state"):
            return "batch", "head", "key channel", "value channel"
        return super().axes(tensor)[: 3 if tensor in ("g", "dg", "beta", "dbeta") else 4]

    def draw(self, case: Case, rng: Generator, dtype: Dtype) -> Problem:
        """Draw inputs like a model's, whose q and k have unit length."""
        B, T, H, N = (case.sizes[size] for size in "BTHN")
        q, k = rng.standard_normal((2, B, T, case.sizes.get("G", H), N))
        v, dy = rng.standard_normal((2, B, T, H, N))
        state, dfinal = rng.standard_normal((2, B, H, N, N))
        g, beta = -np.exp(rng.uniform(-7, 0, (B, T, H))), rng.random((B, T, H))
        if case.values == WIPED:
            g[:, 3::8] = STRONGEST_G
        elif case.values == STRONG:
            g[:, : T - T // 4], g[:, T - T // 4 :] = STRONG_G, WEAK_G
        elif case.values == WEAK:
            g[:], beta = WEAK_G, beta / 8  # or the keys would soon overwrite the state
        elif case.values == ALIKE:
            k += 2 * k[:, :1]
        elif case.values in (HUGE, TINY):
            factor = huge(dtype) if case.values == HUGE else 1 / huge(dtype)
            v, state, dy, dfinal = (x * factor for x in (v, state, dy, dfinal))
        elif case.values == ZERO_KEYS:
            k[:, draw_zeroed(rng, T)] = 0
        positions = self._positions(rng, B, T)
        inputs = {"q": l2_norm_forward(q), "k": l2_norm_forward(k), "v": v, "g": g, "beta": beta}
        upstream = {"y": dy}
        if self.state:
            inputs["state"], upstream["final_state"] = state, dfinal
        return Problem(
            inputs,
            upstream,
            {"positions": positions} if self.documents else {},
            zeros=("dg",) if T == 1 and not self.state else (),
            oracle_only={"positions": positions},
            wide=("g", "state"),
        )

    def oracle(self, problem: Problem, rounding: Rounding | None = None) -> dict[str, Array]:
        """The oracle's own state is the transpose of this op's."""
        q, k, v, g, beta = (problem.inputs[name] for name in ("q", "k", "v", "g", "beta"))
        (B, T, H, N), group = v.shape, v.shape[2] // k.shape[2]
        empty, positions = np.zeros((B, H, N, N)), problem.oracle_only["positions"]
        state, dy = problem.inputs.get("state", empty).mT, problem.upstream["y"]
        dfinal = problem.upstream.get("final_state", empty).mT
        if rounding:
            continuing = positions + (np.arange(T) == 0)  # so that the state is not forgotten
            chunked = ChunkedDeltaRule(q, k, beta, g, continuing, rounding)
            y, final = chunked.forward(v, state)
            dq, dk, dv, dbeta, dg, dstate = chunked.backward(dy, dfinal)
            dg = dg + uncancelled([y * dy, -v * dv], rounding).sum(axis=-1)
        else:
            inputs = share_heads_forward(q, group), share_heads_forward(k, group), v, beta, g
            y, states = delta_rule_forward(*inputs, state, positions)
            final = states[-1]
            dq, dk, dv, dbeta, dg, dstate = delta_rule_backward(
                dy, dfinal, states, *inputs, positions
            )
            dq, dk = share_heads_backward(dq, group), share_heads_backward(dk, group)
        outputs = dict(zip(problem.upstream, (y, final.mT), strict=False))
        grads = dq, dk, dv, dg, dbeta, dstate.mT
        return outputs | dict(zip(problem.gradients, grads, strict=False))

    def elements(self, sizes: Mapping[str, int]) -> int:
        B, T, H, N = (sizes[size] for size in "BTHN")
        return B * T * H * N * N
