"""RWKV-7's time-mix: shift, project, gate, run WKV, read out."""

from typing import NamedTuple

import numpy as np

from gradgate.oracle.blocks.context import Context
from gradgate.oracle.blocks.modules import Modules
from gradgate.oracle.ops.gates import Gated, Raw, gates_backward, gates_forward
from gradgate.oracle.ops.low_rank import low_rank_backward, low_rank_forward
from gradgate.oracle.ops.readout import readout_backward, readout_forward
from gradgate.oracle.ops.shapes import merge_heads, split_heads
from gradgate.oracle.ops.token_shift import token_shift_backward, token_shift_forward
from gradgate.oracle.ops.value_blend import value_blend_backward, value_blend_forward
from gradgate.oracle.ops.wkv import wkv_backward, wkv_final, wkv_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.layers import SHIFTS, STATE, TimeMix

ACTIVATIONS = {"w": "tanh", "a": "identity", "v": "identity", "g": "sigmoid"}  # of the low ranks


class Saved(NamedTuple):
    x: Array
    v_first: Array | None
    shifted: dict[str, Array]
    full: dict[str, Array]
    low: dict[str, Array]
    hidden: dict[str, Array]
    wkv_inputs: list[Array]
    states: Array
    y: Array
    out: Array


def forward(x: Array, spec: TimeMix, m: Modules, context: Context) -> tuple[Array, Saved]:
    p, positions = m.own(spec), context.positions
    v_first = None if spec.first else context.v_first
    initial = p[STATE] if spec.has_state else np.zeros(spec.state_shape, x.dtype)
    before, state = context.recall(spec.prefix, x[:1, :1], initial[None])
    mixes = np.array([p[f"x_{c}"] for c in SHIFTS])
    shifted = dict(zip(SHIFTS, token_shift_forward(x, mixes, positions, before), strict=True))
    full = {c: m.linear(getattr(spec, c), shifted[c]) for c in "rkv"}
    low, hidden = {}, {}
    for c in "wag" if spec.first else "wavg":
        low[c], hidden[c] = low_rank_forward(shifted[c], p[f"{c}1"], p[f"{c}2"], ACTIVATIONS[c])

    r, v = full["r"], full["v"]
    w, k, a, b = gates_forward(Raw(full["k"], low["w"], low["a"]), p)
    if v_first is None:
        context.v_first = v
    else:
        v = value_blend_forward(v, v_first, low["v"], p["v0"])

    r, w, k, v, a, b = wkv_inputs = [split_heads(z) for z in (r, w, k, v, a, b)]
    wkv = wkv_final if context.caches else wkv_forward  # which keeps every state for the backward
    y, states = wkv(r, w, k, v, a, b, state, positions)
    context.keep(spec.prefix, x[:, -1:], states)
    out = merge_heads(readout_forward(y, r, k, v, split_heads(low["g"]), p))
    saved = Saved(x, v_first, shifted, full, low, hidden, wkv_inputs, states, y, out)
    return m.linear(spec.o, out), saved


def backward(dresult: Array, s: Saved, spec: TimeMix, m: Modules, context: Context) -> Array:
    p, (r, w, k, v, a, b), positions = m.own(spec), s.wkv_inputs, context.positions
    dout = split_heads(m.linear_backward(spec.o, dresult, s.out))
    dy, dr_bonus, dk_bonus, dv_bonus, dg, grads = readout_backward(
        dout, s.y, r, k, v, split_heads(s.low["g"]), p
    )

    # r, k and v reach the output twice: through the state and through the bonus.
    unused = np.zeros_like(s.states[-1])
    dr, dw, dk, dv, da, db, dS = wkv_backward(dy, unused, s.states, r, w, k, v, a, b, positions)
    if spec.has_state:
        grads[STATE] = dS.sum(axis=0)
    dr, dw, dk, dv, da, db, dg = (
        merge_heads(d) for d in (dr + dr_bonus, dw, dk + dk_bonus, dv + dv_bonus, da, db, dg)
    )

    raw = Raw(s.full["k"], s.low["w"], s.low["a"])
    draw, gate_grads = gates_backward(Gated(dw, dk, da, db), raw, p)
    grads |= gate_grads
    dlow = {"w": draw.w, "a": draw.a, "g": dg}
    if s.v_first is None:
        dv = dv + context.dv_first
    else:
        dv, dblended, dlow["v"], grads["v0"] = value_blend_backward(
            dv, s.full["v"], s.v_first, s.low["v"], p["v0"]
        )
        context.dv_first = context.dv_first + dblended

    dshifted = {c: np.zeros_like(s.x) for c in SHIFTS}
    for c, d in {"r": dr, "k": draw.k, "v": dv}.items():
        dshifted[c] = m.linear_backward(getattr(spec, c), d, s.shifted[c])
    for c, d in dlow.items():
        dinput, grads[f"{c}1"], grads[f"{c}2"] = low_rank_backward(
            d, s.hidden[c], s.shifted[c], p[f"{c}1"], p[f"{c}2"], ACTIVATIONS[c]
        )
        dshifted[c] += dinput

    dx = np.zeros_like(s.x)
    for c, d in dshifted.items():
        dinput, grads[f"x_{c}"] = token_shift_backward(d, s.x, p[f"x_{c}"], positions)
        dx += dinput
    for name, grad in grads.items():
        m.add_grad(spec.prefix + name, grad)
    return dx
