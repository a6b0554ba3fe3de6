"""References for the transformers' per-token ops, and for the adapters' padding."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from oracle.ops import rms_norm, swiglu
from oracle.ops.rope import rope_backward, rope_forward, rope_tables
from oracle.spec.arrays import Array
from oracle.spec.transformer import Rope
from parity.references.registry import Axes, Expected, added, reference
from parity.sampling import Geometry


@reference({"weight": "_", "*": "S _"})
def rms_norm_forward(x: Array, weight: Array, eps: float) -> Expected:
    return {"out": rms_norm.rms_norm_forward(x, weight, eps)}


# A weight's gradient needs all rows.
@reference(lambda arguments: {} if arguments["dweight"] else {"weight": "_", "*": "S _"})
def rms_norm_backward(
    dy: Array,
    dresidual: Array | None,
    x: Array,
    weight: Array,
    eps: float,
    dweight: Array | None,
    accumulate: bool,
    y: Array | None,
) -> Expected:
    dx, grad = rms_norm.rms_norm_backward(dy, x, weight, eps)
    trainable = {} if dweight is None else {"dweight": added(dweight, grad, accumulate)}
    again = {} if y is None else {"y": rms_norm.rms_norm_forward(x, weight, eps)}
    return {"out": added(dresidual, dx)} | trainable | again


@reference({})
def rope_table(positions: Array, rope: Rope, N: int) -> Expected:
    return {"out": np.stack(rope_tables(positions.ravel(), rope, N), axis=1)}


def _rotary_axes(arguments: Mapping[str, Any]) -> Axes:
    rows = "_" if arguments.get("dbias") or arguments.get("dq_norm") else "S"
    packed = dict.fromkeys(("raw", "dqkv", "out"), f"{rows} QKV")
    return packed | {"table": f"{rows} _ _", "dbias": "QKV"}


@reference(_rotary_axes)
def rotary_forward(
    raw: Array,
    table: Array,
    bias: Array | None,
    q_norm: Array | None,
    k_norm: Array | None,
    N: int,
    group: int,
    eps: float,
) -> Expected:
    def turned(x: Array, weight: Array | None) -> Array:
        normed = x if weight is None else rms_norm.rms_norm_forward(x, weight, eps)
        return rope_forward(normed, table[:, 0], table[:, 1])

    q, k, v = Geometry(N=N, group=group).heads_of(added(bias, raw))
    return {"out": np.hstack([turned(q, q_norm), turned(k, k_norm), v]).reshape(raw.shape)}


@reference(_rotary_axes)
def rotary_backward(
    dqkv: Array,
    raw: Array | None,
    table: Array,
    q_norm: Array | None,
    k_norm: Array | None,
    N: int,
    group: int,
    eps: float,
    dbias: Array | None,
    dq_norm: Array | None,
    dk_norm: Array | None,
    accumulate: bool,
) -> Expected:
    heads_of, expected = Geometry(N=N, group=group).heads_of, {}
    dq, dk, dv = heads_of(dqkv)
    dq, dk = (rope_backward(d, table[:, 0], table[:, 1]) for d in (dq, dk))
    if raw is not None and q_norm is not None and k_norm is not None:
        q, k, _ = heads_of(raw)
        dq, dq_weight = rms_norm.rms_norm_backward(dq, q, q_norm, eps)
        dk, dk_weight = rms_norm.rms_norm_backward(dk, k, k_norm, eps)
        if dq_norm is not None:
            expected["dq_norm"] = added(dq_norm, dq_weight, accumulate)
            expected["dk_norm"] = added(dk_norm, dk_weight, accumulate)
    draw = np.hstack([dq, dk, dv]).reshape(dqkv.shape)
    if dbias is not None:
        expected["dbias"] = added(dbias, draw.sum(axis=0), accumulate)
    return {"dqkv": draw} | expected


@reference({"*": "S _"})
def swiglu_forward(gate_up: Array) -> Expected:
    return {"out": swiglu.swiglu_forward(*np.hsplit(gate_up, 2))}


@reference({"*": "S _"})
def swiglu_backward(dy: Array, gate_up: Array, y: Array | None) -> Expected:
    halves = np.hsplit(gate_up, 2)
    again = {} if y is None else {"y": swiglu.swiglu_forward(*halves)}
    return {"gate_up": np.hstack(swiglu.swiglu_backward(dy, *halves))} | again


@reference({})
def pad(part: Array, out: Array, top: int, left: int, scale: float) -> Expected:
    below, right = np.subtract(out.shape, part.shape) - (top, left)
    return {"out": np.pad(scale * part, ((top, below), (left, right)))}


@reference({})
def crop(whole: Array, out: Array, top: int, left: int, scale: float, accumulate: bool) -> Expected:
    height, width = out.shape
    return {"out": added(out, scale * whole[top:, left:][:height, :width], accumulate)}
