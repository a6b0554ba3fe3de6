"""References for the time-mix's per-token ops. Heads are independent, so they are sampled."""

import numpy as np

from oracle.ops.shapes import merge_heads, split_heads
from oracle.ops.value_blend import value_blend_backward, value_blend_forward
from oracle.rwkv import gates, readout
from oracle.spec.arrays import Array, Weights
from parity.references.registry import Expected, added, reference

AXES = {"dvectors": "K HN", "*": "_ HN"}
GATE_VECTORS = ("w0", "a0", "k_k", "k_a", "v0")


@reference(AXES)
def gates_forward(
    raw_k: Array,
    raw_w: Array,
    raw_a: Array,
    raw_v: Array,
    v_first: Array | None,
    v_gate: Array,
    vectors: Array,
) -> Expected:
    p = dict(zip(GATE_VECTORS, vectors, strict=False))
    expected = gates.gates_forward(gates.Raw(raw_k, raw_w, raw_a), p)._asdict()
    if v_first is not None:
        expected["v"] = value_blend_forward(raw_v, v_first, v_gate, p["v0"])
    return expected


@reference(AXES)
def gates_backward(
    dw: Array,
    dk: Array,
    dv: Array,
    da: Array,
    db: Array,
    dv_later: Array | None,
    raw_k: Array,
    raw_w: Array,
    raw_a: Array,
    raw_v: Array,
    v_first: Array | None,
    v_gate: Array,
    vectors: Array,
    dvectors: Array,
    accumulate: bool,
) -> Expected:
    p = dict(zip(GATE_VECTORS, vectors, strict=False))
    d, grads = gates.gates_backward(gates.Gated(dw, dk, da, db), gates.Raw(raw_k, raw_w, raw_a), p)
    expected = {"draw_k": d.k, "draw_w": d.w, "draw_a": d.a}
    if v_first is None:
        expected["draw_v"] = added(dv_later, dv)
    else:
        expected["draw_v"], dv_first, expected["dv_gate"], grads["v0"] = value_blend_backward(
            dv, raw_v, v_first, v_gate, p["v0"]
        )
        expected["dv_first"] = added(dv_later, dv_first)
    stacked = np.stack([grads[name] for name in p])
    return expected | {"dvectors": added(dvectors, stacked, accumulate)}


@reference(AXES)
def readout_forward(y: Array, r: Array, k: Array, v: Array, g: Array, vectors: Array) -> Expected:
    y, r, k, v, g = map(split_heads, (y, r, k, v, g))
    return {"out": merge_heads(readout.readout_forward(y, r, k, v, g, _readout_weights(vectors)))}


@reference(AXES)
def readout_backward(
    dout: Array,
    y: Array,
    r: Array,
    k: Array,
    v: Array,
    g: Array,
    vectors: Array,
    dvectors: Array,
    accumulate: bool,
) -> Expected:
    p = _readout_weights(vectors)
    dout, y, r, k, v, g = map(split_heads, (dout, y, r, k, v, g))
    dy, dr, dk, dv, dg, grads = readout.readout_backward(dout, y, r, k, v, g, p)
    by_head = {"dy": dy, "dr": dr, "dk": dk, "dv": dv, "dg": dg}
    stacked = np.stack([grads[name].ravel() for name in p])
    expected = {name: merge_heads(d) for name, d in by_head.items()}
    return expected | {"dvectors": added(dvectors, stacked, accumulate)}


def _readout_weights(vectors: Array) -> Weights:
    return {"ln_x.weight": vectors[0], "ln_x.bias": vectors[1], "r_k": split_heads(vectors[2])}
