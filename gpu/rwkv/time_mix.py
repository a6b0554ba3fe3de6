"""RWKV-7's time-mix."""

from dataclasses import dataclass

from gradgate.gpu.layers import Linear, Norm, Scope, Vectors
from gradgate.gpu.ops.activation import activation_backward, activation_forward
from gradgate.gpu.ops.gated_wkv import VECTORS, Projections, gated_wkv_backward, gated_wkv_forward
from gradgate.gpu.ops.reduce_partials import reduce_partials
from gradgate.gpu.ops.spans import longest_span
from gradgate.gpu.rwkv.projection import Projection
from gradgate.gpu.tensor import FLOAT32, Tensor
from gradgate.oracle.spec.config import RwkvConfig
from gradgate.oracle.spec.parameters import SHIFTS, STATE

ACTIVATIONS = {"w": "tanh", "a": None, "v": None, "g": "sigmoid"}


@dataclass
class FirstValue:
    """Block 0's value, which the later blocks blend in, and the gradient they have gathered."""

    value: Tensor | None = None
    grad: Tensor | None = None


class LowRank:
    def __init__(self, scope: Scope, letter: str) -> None:
        self._p, self._activation = scope.p, ACTIVATIONS[letter]
        self._down = Linear(scope, f"att.{letter}1", inputs_first=True)
        self._up = Linear(scope, f"att.{letter}2", inputs_first=True)

    def forward(self, x: Tensor) -> Tensor:
        self._hidden = self._down.forward(x)
        if self._activation:
            activation_forward(self._p, self._hidden, self._activation)
        return self.output()

    def output(self) -> Tensor:
        """Computed anew, which costs one write."""
        return self._up.forward(self._hidden)

    def backward(self, dy: Tensor, out: Tensor | None = None) -> Tensor:
        dhidden = self._up.backward(dy)
        if self._activation:
            activation_backward(self._p, dhidden, self._hidden, self._activation)
        return self._down.backward(dhidden, out=out)


class ReceptanceAndKey:
    """One product of stacks, unless adapters set the two apart."""

    def __init__(self, scope: Scope, config: RwkvConfig) -> None:
        self._apart = [Projection(scope, config, name) for name in "rk" if config.lora]
        self._both = Linear(scope, "att.receptance.weight", "att.key.weight")

    def forward(self, x: Tensor) -> list[Tensor]:
        if self._apart:
            return [layer.forward(x[i]) for i, layer in enumerate(self._apart)]
        both = self._both.forward(x)
        return [both[0], both[1]]

    def backward(self, dy: Tensor, out: Tensor) -> None:
        for i, layer in enumerate(self._apart):
            layer.backward(dy[i], out=out[i])
        if not self._apart:
            self._both.backward(dy, out=out)


class TimeMix:
    def __init__(
        self, scope: Scope, config: RwkvConfig, first_value: FirstValue, is_first: bool
    ) -> None:
        self._scope, self._first_value = scope, first_value
        self._norm = Norm(scope, "ln1", [f"att.x_{c}" for c in SHIFTS])
        self._rk = ReceptanceAndKey(scope, config)
        self._v = Projection(scope, config, "v")
        self._low_rank = {c: LowRank(scope, c) for c in ("wag" if is_first else "wavg")}
        names = VECTORS[:-1] if is_first else VECTORS
        self._vectors = Vectors(scope, [f"att.{name}" for name in names])
        self._span = longest_span(scope.p)
        self.output = Projection(scope, config, "o")
        self._seam = scope.seam(STATE)
        if config.has_state and not self._seam.before:  # no segment comes before this one
            state = scope.vector(STATE)
            dbefore = scope.p.empty(scope.positions.shape[0], *state.shape, dtype=FLOAT32)
            before = state.reshape(1, *state.shape)
            self._seam = self._seam._replace(before=before, dbefore=dbefore, learnt=True)

    def hidden(self, x: Tensor) -> Tensor:
        s, p = self._scope, self._scope.p
        shifted = self._norm.forward(x)
        rk, v = self._rk.forward(shifted[:2]), self._v.forward(shifted[2])
        low = {c: layer.forward(shifted[SHIFTS.index(c)]) for c, layer in self._low_rank.items()}

        first = self._first_value.value if "v" in low else None
        self._x = Projections(rk[0], rk[1], low["w"], low["a"], v, low["g"], first, low.get("v"))
        self._first_value.value = first or v
        out, self._y, self._trace = gated_wkv_forward(
            p, self._x, self._vectors.values, s.positions, self._span, s.training, self._seam
        )
        return out

    def backward(self, dx: Tensor) -> Tensor:
        s, p, low_rank = self._scope, self._scope.p, self._low_rank
        assert self._y and self._trace
        drk, dshifted = p.empty(2, *dx.shape), p.empty(len(SHIFTS), *dx.shape)
        d = gated_wkv_backward(
            p,
            self.output.backward(dx),
            self._first_value.grad,
            self._x._replace(raw_w=low_rank["w"].output(), raw_a=low_rank["a"].output()),
            self._vectors.values,
            s.positions,
            self._span,
            self._y,
            self._trace,
            drk[0],
            drk[1],
            self._vectors.grad,
            s.accumulate,
            self._seam,
        )
        if self._seam.learnt:
            dbefore, dstate = self._seam.dbefore, s.grad(STATE)
            assert dbefore and dstate
            reduce_partials(p, dbefore, dstate, s.accumulate)
        self._first_value.grad = d.dv_first

        # The value's shift feeds two projections: the full one and the blend's gate.
        dgated = d.dv_gate and low_rank["v"].backward(d.dv_gate)
        self._v.backward(d.draw_v, add=dgated, out=dshifted[2])
        self._rk.backward(drk, out=dshifted[:2])
        for c, dlow in {"w": d.draw_w, "a": d.draw_a, "g": d.dg}.items():
            low_rank[c].backward(dlow, out=dshifted[SHIFTS.index(c)])
        return self._norm.backward(dshifted, dresidual=dx)
