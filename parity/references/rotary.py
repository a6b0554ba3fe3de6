"""References for the bias, the q/k norm and the rotation."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradgate.oracle.ops import rms_norm
from gradgate.oracle.ops.rope import rope_backward, rope_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.compare.sampling import Geometry
from gradgate.parity.references.registry import Axes, Expected, added, reference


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
