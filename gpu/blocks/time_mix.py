"""RWKV-7's time-mix."""

from collections.abc import Iterable, Sequence

from gradgate.gpu.blocks.base import Block, Kept, Shared
from gradgate.gpu.blocks.norms import LayerNormBlock
from gradgate.gpu.cache import SHUT, Cache
from gradgate.gpu.linear.plain import PlainLinear
from gradgate.gpu.linear.projection import Projection, joined_names
from gradgate.gpu.ops import low_rank
from gradgate.gpu.ops.activation import activation_backward, activation_forward
from gradgate.gpu.ops.carried_state import NO_CARRY
from gradgate.gpu.ops.gated_wkv import VECTORS, Projections, gated_wkv_backward, gated_wkv_forward
from gradgate.gpu.ops.reduce_partials import reduce_partials
from gradgate.gpu.ops.spans import longest_span
from gradgate.gpu.ops.wkv_step import wkv_step
from gradgate.gpu.tensor import FLOAT32, DType, Tensor
from gradgate.gpu.weights.scope import Scope, Vectors
from gradgate.oracle.spec.layers import (
    SHIFTS,
    STATE,
    LayerNorm,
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
        self._scope, self._spec, self._shared, prefix = scope, spec, shared, spec.prefix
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

    @staticmethod
    def states(norm: LayerNorm, spec: TimeMix, real: DType) -> Kept:
        return LayerNormBlock.states(norm) | {spec.prefix + STATE: (spec.state_shape, FLOAT32)}

    def hidden(self, x: Tensor) -> Tensor:
        s, p = self._scope, self._scope.p
        self._shifted = shifted = self._norm.shifted(x)
        if s.cache:
            return self._decode(s.cache, shifted)
        rk, v = self._rk.forward(shifted[:2]), self._v.forward(shifted[2])
        self._x = self._joined([*rk, v], self._low_ranks(shifted))
        self._out, self._y, self._trace = gated_wkv_forward(
            p, self._x, self._vectors.values, s.positions, self._span, s.training, self._carried
        )
        return self._out

    def backward(self, dy: Tensor, dresidual: Tensor) -> Tensor:
        s, p, layers = self._scope, self._scope.p, self._low_rank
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
        dgated = d.dv_gate and layers["v"].backward(d.dv_gate)
        self._v.backward(d.draw_v, self._shifted[2], add=dgated, out=dshifted[2])
        self._rk.backward(drk, out=dshifted[:2])
        for c, dlow in {"w": d.draw_w, "a": d.draw_a, "g": d.dg}.items():
            layers[c].backward(dlow, out=dshifted[SHIFTS.index(c)])
        return self._norm.backward(dshifted, dresidual)

    def _decode(self, cache: Cache, shifted: Tensor) -> Tensor:
        s, p, spec, vectors = self._scope, self._scope.p, self._spec, self._vectors.values
        low, names = self._low_ranks(shifted), [x.weight for x in spec.linears[:3]]
        if s.config.lora or s.config.quantize or s.frozen.fp8.groups:
            rkv = [Projection(s, x).forward(shifted[i]) for i, x in enumerate(spec.linears[:3])]
        else:
            stack = PlainLinear(s, *names).forward(shifted[:3])
            rkv = [stack[i] for i in range(3)]
        x, initial = self._joined(rkv, low), self._carried.before
        if cache.stage == "step":
            return wkv_step(p, x, vectors, cache.places, cache.tensors[self._state], initial)
        cache.fill_padding(p, x.raw_k, 0)
        cache.fill_padding(p, x.raw_w, SHUT)
        carried = cache.carried(p, self._state)
        if initial and not carried.before:
            carried = carried._replace(before=initial, learnt=True)
        out = gated_wkv_forward(p, x, vectors, s.positions, self._span, False, carried).out
        cache.keep(p, self._state, carried)
        return out

    def _low_ranks(self, shifted: Tensor) -> dict[str, Tensor]:
        s, layers = self._scope, self._low_rank
        if not (s.cache and s.cache.stage == "step" and low_rank.suits(self._spec.low_rank)):
            return {c: layer.forward(shifted[SHIFTS.index(c)]) for c, layer in layers.items()}
        matrices = {c + i: s.matrix(self._spec.prefix + c + i) for c in layers for i in "12"}
        stack = low_rank.low_rank_step(s.p, shifted, low_rank.LowRanks(**matrices))
        return {c: stack[low_rank.LETTERS.index(c)] for c in layers}

    def _joined(self, rkv: Sequence[Tensor], low: dict[str, Tensor]) -> Projections:
        (r, k, v), first = rkv, self._shared.v_first if "v" in low else None
        self._shared.v_first = first or v
        return Projections(r, k, low["w"], low["a"], v, low["g"], first, low.get("v"))
