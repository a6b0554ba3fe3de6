"""RWKV-7's time-mix."""

from collections.abc import Iterable, Sequence

from gradgate.gpu.blocks.base import Block, Shared
from gradgate.gpu.blocks.norms import LayerNormBlock
from gradgate.gpu.linear.plain import PlainLinear
from gradgate.gpu.linear.projection import Projection, joined_names
from gradgate.gpu.ops.activation import activation_backward, activation_forward
from gradgate.gpu.ops.carried_state import NO_CARRY
from gradgate.gpu.ops.gated_wkv import VECTORS, Projections, gated_wkv_backward, gated_wkv_forward
from gradgate.gpu.ops.reduce_partials import reduce_partials
from gradgate.gpu.ops.spans import longest_span
from gradgate.gpu.tensor import FLOAT32, Tensor
from gradgate.gpu.weights.scope import Scope, Vectors
from gradgate.oracle.spec.layers import (
    SHIFTS,
    STATE,
    Linear,
    Norm,
    TimeMix,
)

ACTIVATIONS = {"w": "tanh", "a": None, "v": None, "g": "sigmoid"}


class LowRankProjection:
    def __init__(self, scope: Scope, prefix: str, letter: str) -> None:
        self._p, self._activation = scope.p, ACTIVATIONS[letter]
        self._down = PlainLinear(scope, f"{prefix}{letter}1", inputs_first=True)
        self._up = PlainLinear(scope, f"{prefix}{letter}2", inputs_first=True)

    def forward(self, x: Tensor) -> Tensor:
        self._hidden = self._down.forward(x)
        if self._activation:
            activation_forward(self._p, self._hidden, self._activation)
        return self._up.forward(self._hidden)

    def backward(self, dy: Tensor, out: Tensor | None = None) -> Tensor:
        dhidden = self._up.backward(dy)
        if self._activation:
            activation_backward(self._p, dhidden, self._hidden, self._activation)
        return self._down.backward(dhidden, out=out)


class ReceptanceAndKey:
    """The projections r and k: one batched matmul, unless they have adapters or take FP8."""

    def __init__(self, scope: Scope, r: Linear, k: Linear) -> None:
        apart = scope.config.lora or scope.fp8 or r.weight in scope.frozen.fp8.groups
        self._apart = [Projection(scope, linear) for linear in (r, k) if apart]
        self._both = PlainLinear(scope, r.weight, k.weight)

    def forward(self, x: Tensor) -> list[Tensor]:
        self._x = x
        if self._apart:
            return [projection.forward(x[i]) for i, projection in enumerate(self._apart)]
        both = self._both.forward(x)
        return [both[0], both[1]]

    def backward(self, dy: Tensor, out: Tensor) -> None:
        for i, projection in enumerate(self._apart):
            projection.backward(dy[i], self._x[i], out=out[i])
        if not self._apart:
            self._both.backward(dy, out=out)


class TimeMixBlock(Block):
    def __init__(self, scope: Scope, norm: Norm | None, spec: TimeMix, shared: Shared) -> None:
        self._scope, self._shared, prefix = scope, shared, spec.prefix
        self._norm = LayerNormBlock(scope, norm, [f"{prefix}x_{c}" for c in SHIFTS])
        self._rk, self._v = ReceptanceAndKey(scope, spec.r, spec.k), Projection(scope, spec.v)
        letters, names = ("wag", VECTORS[:-1]) if spec.first else ("wavg", VECTORS)
        self._low_rank = {c: LowRankProjection(scope, prefix, c) for c in letters}
        self._vectors = Vectors(scope, [prefix + name for name in names])
        self._span = longest_span(scope.p)
        self.output = Projection(scope, spec.o)
        self._state = prefix + STATE
        self._carried = scope.carried.get(self._state, NO_CARRY)
        if spec.has_state and not self._carried.before:  # no segment comes before this one
            before = scope.vector(self._state).reshape(1, *spec.state_shape)
            dbefore = scope.p.empty(scope.positions.shape[0], *spec.state_shape, dtype=FLOAT32)
            self._carried = self._carried._replace(before=before, dbefore=dbefore, learnt=True)

    @staticmethod
    def neighbours(spec: TimeMix) -> Iterable[Sequence[str]]:
        return [spec.prefix + name for name in VECTORS], *joined_names(spec.r, spec.k, spec.v)

    def hidden(self, x: Tensor) -> Tensor:
        s, p = self._scope, self._scope.p
        self._shifted = shifted = self._norm.shifted(x)
        rk, v = self._rk.forward(shifted[:2]), self._v.forward(shifted[2])
        low = {c: layer.forward(shifted[SHIFTS.index(c)]) for c, layer in self._low_rank.items()}

        first = self._shared.v_first if "v" in low else None
        self._x = Projections(rk[0], rk[1], low["w"], low["a"], v, low["g"], first, low.get("v"))
        self._shared.v_first = first or v
        self._out, self._y, self._trace = gated_wkv_forward(
            p, self._x, self._vectors.values, s.positions, self._span, s.training, self._carried
        )
        return self._out

    def backward(self, dy: Tensor, dresidual: Tensor) -> Tensor:
        s, p, low_rank = self._scope, self._scope.p, self._low_rank
        assert self._y and self._trace
        drk, dshifted = p.empty(2, *dy.shape), p.empty(len(SHIFTS), *dy.shape)
        d = gated_wkv_backward(
            p,
            self.output.backward(dy, self._out),
            self._shared.dv_first,
            self._x,
            self._vectors.values,
            s.positions,
            self._span,
            self._y,
            self._trace,
            drk[0],
            drk[1],
            self._vectors.grad,
            s.accumulate,
            self._carried,
        )
        if self._carried.learnt:
            dbefore, dstate = self._carried.dbefore, s.grad(self._state)
            assert dbefore and dstate
            reduce_partials(p, dbefore, dstate, s.accumulate)
        self._shared.dv_first = d.dv_first

        # The value's shift feeds two projections: the full one and the blend's gate.
        dgated = d.dv_gate and low_rank["v"].backward(d.dv_gate)
        self._v.backward(d.draw_v, self._shifted[2], add=dgated, out=dshifted[2])
        self._rk.backward(drk, out=dshifted[:2])
        for c, dlow in {"w": d.draw_w, "a": d.draw_a, "g": d.dg}.items():
            low_rank[c].backward(dlow, out=dshifted[SHIFTS.index(c)])
        return self._norm.backward(dshifted, dresidual)
