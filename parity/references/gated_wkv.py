"""References for the time-mix's fused op. Heads are independent, so they are sampled."""

from collections.abc import Callable, Sequence

import numpy as np

from gradgate.gpu.ops.gated_wkv import VECTORS
from gradgate.oracle.ops import wkv
from gradgate.oracle.ops.value_blend import value_blend_backward, value_blend_forward
from gradgate.oracle.rounding import Rounding, exact
from gradgate.oracle.rwkv import gates, readout
from gradgate.oracle.spec.arrays import Array, Weights
from gradgate.oracle.spec.config import HEAD_SIZE
from gradgate.parity.references.registry import Expected, added, reference
from gradgate.parity.references.wkv import by_head
from gradgate.parity.rounded.wkv import ChunkedWkv

# Beyond this, every token's state is too much to keep, and the unrounded chunks are the truth.
MOST_TOKENS = 4096


@reference(
    {"positions": "B _", "vectors": "_ HN", "before": "B H _ _", "after": "B H _ _", "*": "BT HN"},
    internal=("trace",),
)
def gated_wkv_forward(
    r: Array,
    raw_k: Array,
    raw_w: Array,
    raw_a: Array,
    raw_v: Array,
    g: Array,
    v_first: Array | None,
    v_gate: Array,
    vectors: Array,
    positions: Array,
    span: int,
    training: bool,
    before: Array | None,
    after: Array | None,
    learnt: bool,
    rounding: Rounding | None = None,
) -> Expected:
    p, stored = _weights(vectors), rounding or exact
    w, k, a, b = gates.gates_forward(gates.Raw(raw_k, raw_w, raw_a), p)
    v = raw_v if v_first is None else value_blend_forward(raw_v, v_first, v_gate, p["v0"])
    r, w, k, v, a, b, g = by_head(positions, r, w, k, v, a, b, g)
    takes = _takes_state(positions, learnt)
    y, final, _ = _wkv(
        [r, w, k, stored(v), a, b], takes * _or_zero(before), positions, span, rounding
    )
    out = readout.readout_forward(stored(y), r, k, stored(v), g, p)
    results = {"out": out, "y": y} if training else {"out": out}
    expected = {name: x.reshape(raw_k.shape) for name, x in results.items()}
    return expected | ({} if after is None else {"after": final})


# The vectors' gradients need all rows.
@reference(
    {"positions": "_ _", "dvectors": "K HN", "*": "_ HN"}
    | dict.fromkeys(("before", "dafter", "dbefore"), "_ H _ _")
)
def gated_wkv_backward(
    dout: Array,
    dv_later: Array | None,
    r: Array,
    raw_k: Array,
    raw_w: Array,
    raw_a: Array,
    raw_v: Array,
    g: Array,
    v_first: Array | None,
    v_gate: Array,
    vectors: Array,
    positions: Array,
    span: int,
    y: Array,
    dvectors: Array | None,
    accumulate: bool,
    before: Array | None,
    dafter: Array | None,
    dbefore: Array | None,
    learnt: bool,
    rounding: Rounding | None = None,
) -> Expected:
    p, stored, raw = _weights(vectors), rounding or exact, gates.Raw(raw_k, raw_w, raw_a)
    w, k, a, b = gates.gates_forward(raw, p)
    v = raw_v if v_first is None else value_blend_forward(raw_v, v_first, v_gate, p["v0"])
    r, w, k, v, a, b, g, y, dout = by_head(positions, r, w, k, v, a, b, g, y, dout)

    dy, dr_bonus, dk_bonus, dv_bonus, dg, grads = readout.readout_backward(dout, y, r, k, v, g, p)
    takes = _takes_state(positions, learnt)
    *_, backward = _wkv(
        [r, w, k, stored(v), a, b], takes * _or_zero(before), positions, span, rounding
    )
    dr, dw, dk, dv, da, db, dstate = backward(stored(dy), _or_zero(dafter))
    totals = dr + dr_bonus, dw, dk + dk_bonus, dv + stored(dv_bonus), da, db, dg
    dr, dw, dk, dv, da, db, dg = (d.reshape(raw_k.shape) for d in totals)

    d, gate_grads = gates.gates_backward(gates.Gated(dw, dk, da, db), raw, p)
    expected = {"dr": dr, "draw_k": d.k, "draw_w": d.w, "draw_a": d.a, "dg": dg}
    if v_first is None:
        expected["draw_v"] = added(dv_later, dv)
    else:
        expected["draw_v"], dv_first, expected["dv_gate"], grads["v0"] = value_blend_backward(
            dv, raw_v, v_first, v_gate, p["v0"]
        )
        expected["dv_first"] = added(dv_later, dv_first)
    if dbefore is not None:
        expected["dbefore"] = takes * dstate
    if dvectors is not None:
        stacked = np.stack([(grads | gate_grads)[name].ravel() for name in p])
        expected["dvectors"] = added(dvectors, stacked, accumulate)
    return expected


def _wkv(
    inputs: list[Array], state: Array, positions: Array, span: int, rounding: Rounding | None
) -> tuple[Array, Array, Callable[[Array, Array], Sequence[Array]]]:
    """-> y, the final state, and a function from their gradients to the inputs' and the state's."""
    r, w, k, v, a, b = inputs
    zeros = np.zeros((len(r), r.shape[2], HEAD_SIZE, HEAD_SIZE))
    if rounding or positions.size > MOST_TOKENS:
        chunked = ChunkedWkv(r, w, k, v, a, b, positions, rounding or exact, span)
        return *chunked.forward(zeros + state), lambda dy, dS: chunked.backward(dy, zeros + dS)
    y, states = wkv.wkv_forward(r, w, k, v, a, b, zeros + state, positions)
    return (
        y,
        states[-1].copy(),
        lambda dy, dS: wkv.wkv_backward(dy, zeros + dS, states, r, w, k, v, a, b, positions),
    )


def _takes_state(positions: Array, learnt: bool) -> Array:
    """For each row, whether it starts from the state before it."""
    return (bool(learnt) | (positions[:, 0] > 0))[:, None, None, None]


def _or_zero(state: Array | None) -> Array:
    return np.zeros(()) if state is None else state


def _weights(vectors: Array) -> Weights:
    p = dict(zip(VECTORS, vectors, strict=False))
    return p | {"r_k": p["r_k"].reshape(-1, HEAD_SIZE)}
