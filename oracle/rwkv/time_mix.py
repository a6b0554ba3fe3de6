"""RWKV-7's time-mix: shift, project, gate, run WKV, read out."""

from typing import NamedTuple

import numpy as np

from gradgate.oracle.ops.linear import linear_backward, linear_forward
from gradgate.oracle.ops.low_rank import low_rank_backward, low_rank_forward
from gradgate.oracle.ops.shapes import merge_heads, split_heads
from gradgate.oracle.ops.token_shift import token_shift_backward, token_shift_forward
from gradgate.oracle.ops.value_blend import value_blend_backward, value_blend_forward
from gradgate.oracle.ops.wkv import wkv_backward, wkv_forward
from gradgate.oracle.rwkv.gates import Gated, Raw, gates_backward, gates_forward
from gradgate.oracle.rwkv.readout import readout_backward, readout_forward
from gradgate.oracle.spec.arrays import Array, Grads, Weights
from gradgate.oracle.spec.parameters import SHIFTS

FULL = {"r": "receptance.weight", "k": "key.weight", "v": "value.weight"}
LOW_RANK = {"w": "tanh", "a": "identity", "v": "identity", "g": "sigmoid"}


class TimeMixSaved(NamedTuple):
    x: Array
    positions: Array
    v_first: Array | None
    shifted: dict[str, Array]
    full: dict[str, Array]
    low: dict[str, Array]
    hidden: dict[str, Array]
    wkv_inputs: list[Array]
    states: Array
    y: Array
    out: Array


def time_mix_forward(
    x: Array, v_first: Array | None, positions: Array, p: Weights
) -> tuple[Array, TimeMixSaved]:
    """x (B,T,C) -> (B,T,C). Block 0 has no `v_first`: its own `full["v"]` becomes that."""
    shifted = {c: token_shift_forward(x, p[f"x_{c}"], positions) for c in SHIFTS}
    full = {c: linear_forward(shifted[c], p[name]) for c, name in FULL.items()}
    low, hidden = {}, {}
    for c, activation in LOW_RANK.items():
        if c != "v" or v_first is not None:
            low[c], hidden[c] = low_rank_forward(shifted[c], p[f"{c}1"], p[f"{c}2"], activation)

    r, v = full["r"], full["v"]
    w, k, a, b = gates_forward(Raw(full["k"], low["w"], low["a"]), p)
    if v_first is not None:
        v = value_blend_forward(v, v_first, low["v"], p["v0"])

    r, w, k, v, a, b = wkv_inputs = [split_heads(z) for z in (r, w, k, v, a, b)]
    B, _, H, N = r.shape
    initial = np.zeros((B, H, N, N), x.dtype) + p.get("time_state", 0)  # if one has been learnt
    y, states = wkv_forward(r, w, k, v, a, b, initial, positions)
    out = merge_heads(readout_forward(y, r, k, v, split_heads(low["g"]), p))

    saved = TimeMixSaved(
        x, positions, v_first, shifted, full, low, hidden, wkv_inputs, states, y, out
    )
    return linear_forward(out, p["output.weight"]), saved


def time_mix_backward(
    dresult: Array, dv_first: Array, s: TimeMixSaved, p: Weights
) -> tuple[Array, Array, Grads]:
    """-> dx, dv_first, grads. Later blocks add to `dv_first`, and block 0 uses it up."""
    r, w, k, v, a, b = s.wkv_inputs
    dout, doutput = linear_backward(dresult, s.out, p["output.weight"])
    dy, dr_bonus, dk_bonus, dv_bonus, dg, grads = readout_backward(
        split_heads(dout), s.y, r, k, v, split_heads(s.low["g"]), p
    )
    grads["output.weight"] = doutput

    # r, k and v reach the output twice: through the state and through the bonus.
    unused = np.zeros_like(s.states[-1])
    dr, dw, dk, dv, da, db, dS = wkv_backward(dy, unused, s.states, r, w, k, v, a, b, s.positions)
    if "time_state" in p:
        grads["time_state"] = dS.sum(axis=0)
    dr, dw, dk, dv, da, db, dg = (
        merge_heads(d) for d in (dr + dr_bonus, dw, dk + dk_bonus, dv + dv_bonus, da, db, dg)
    )

    raw = Raw(s.full["k"], s.low["w"], s.low["a"])
    draw, gate_grads = gates_backward(Gated(dw, dk, da, db), raw, p)
    grads |= gate_grads
    dlow = {"w": draw.w, "a": draw.a, "g": dg}
    if s.v_first is None:
        dv = dv + dv_first
    else:
        dv, dblended, dlow["v"], grads["v0"] = value_blend_backward(
            dv, s.full["v"], s.v_first, s.low["v"], p["v0"]
        )
        dv_first = dv_first + dblended

    dshifted = {c: np.zeros_like(s.x) for c in SHIFTS}
    for c, d in {"r": dr, "k": draw.k, "v": dv}.items():
        dshifted[c], grads[FULL[c]] = linear_backward(d, s.shifted[c], p[FULL[c]])
    for c, d in dlow.items():
        dinput, grads[f"{c}1"], grads[f"{c}2"] = low_rank_backward(
            d, s.hidden[c], s.shifted[c], p[f"{c}1"], p[f"{c}2"], LOW_RANK[c]
        )
        dshifted[c] += dinput

    dx = np.zeros_like(s.x)
    for c, d in dshifted.items():
        dinput, grads[f"x_{c}"] = token_shift_backward(d, s.x, p[f"x_{c}"], s.positions)
        dx += dinput
    return dx, dv_first, grads
