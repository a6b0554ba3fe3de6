"""RWKV-7's time-mix."""

from dataclasses import dataclass

from gpu.layers import Linear, Norm, Scope, Vectors
from gpu.ops.activation import activation_backward, activation_forward
from gpu.ops.gates import GatedGradients, Raw, gates_backward, gates_forward
from gpu.ops.readout import ReadoutInputs, readout_backward, readout_forward
from gpu.ops.wkv import WkvInputs, wkv_backward, wkv_forward
from gpu.tensor import Tensor
from oracle.spec.parameters import SHIFTS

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
        return self._up.forward(self._hidden)

    def backward(self, dy: Tensor, out: Tensor | None = None) -> Tensor:
        dhidden = self._up.backward(dy)
        if self._activation:
            activation_backward(self._p, dhidden, self._hidden, self._activation)
        return self._down.backward(dhidden, out=out)


class TimeMix:
    def __init__(self, scope: Scope, first_value: FirstValue, is_first: bool) -> None:
        self._scope, self._first_value = scope, first_value
        self._norm = Norm(scope, "ln1", [f"att.x_{c}" for c in SHIFTS])
        self._rk = Linear(scope, "att.receptance.weight", "att.key.weight")
        self._v = Linear(scope, "att.value.weight")
        self._low_rank = {c: LowRank(scope, c) for c in ("wag" if is_first else "wavg")}
        gates = ["att.w0", "att.a0", "att.k_k", "att.k_a"]
        self._gates = Vectors(scope, gates if is_first else [*gates, "att.v0"])
        self._readout = Vectors(scope, ["att.ln_x.weight", "att.ln_x.bias", "att.r_k"])
        self._output = Linear(scope, "att.output.weight")

    def forward(self, x: Tensor) -> Tensor:
        s, p = self._scope, self._scope.p
        shifted = self._norm.forward(x)
        rk, v = self._rk.forward(shifted[:2]), self._v.forward(shifted[2])
        low = {c: layer.forward(shifted[SHIFTS.index(c)]) for c, layer in self._low_rank.items()}

        self._raw = Raw(rk[1], low["w"], low["a"], v, self._first_value.value, low.get("v"))
        self._first_value.value = self._first_value.value or v
        gated = gates_forward(p, self._raw, self._gates.values)
        self._wkv_inputs = WkvInputs(rk[0], *gated)
        y, _, self._trace = wkv_forward(p, self._wkv_inputs, s.positions, training=s.training)

        self._readout_inputs = ReadoutInputs(y, rk[0], gated.k, gated.v, low["g"])
        out = readout_forward(p, self._readout_inputs, self._readout.values)
        return self._output.forward(out, add=x)

    def backward(self, dx: Tensor) -> Tensor:
        s, p = self._scope, self._scope.p
        assert self._trace is not None
        drk, dshifted = p.empty(2, *dx.shape), p.empty(len(SHIFTS), *dx.shape)
        dy, dr, dk, dv, dg = readout_backward(
            p,
            self._output.backward(dx),
            self._readout_inputs,
            self._readout.values,
            drk[0],
            self._readout.grad,
            s.accumulate,
        )
        self._low_rank["g"].backward(dg, out=dshifted[SHIFTS.index("g")])
        d = wkv_backward(p, dy, self._wkv_inputs, s.positions, self._trace, dr=dr, dk=dk, dv=dv)
        draw = gates_backward(
            p,
            GatedGradients(d.dw, d.dk, d.dv, d.da, d.db),
            self._first_value.grad,
            self._raw,
            self._gates.values,
            drk[1],
            self._gates.grad,
            s.accumulate,
        )
        self._first_value.grad = draw.dv_first

        # The value's shift feeds two projections: the full one and the blend's gate.
        dgated = None if draw.dv_gate is None else self._low_rank["v"].backward(draw.dv_gate)
        self._v.backward(draw.draw_v, add=dgated, out=dshifted[2])
        self._rk.backward(drk, out=dshifted[:2])
        self._low_rank["w"].backward(draw.draw_w, out=dshifted[SHIFTS.index("w")])
        self._low_rank["a"].backward(draw.draw_a, out=dshifted[SHIFTS.index("a")])
        return self._norm.backward(dshifted, dresidual=dx)
