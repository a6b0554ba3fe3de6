"""References for WKV. The truth is the oracle's token loop; the chunked form sets the bound."""

import numpy as np

from gradgate.oracle.ops import wkv
from gradgate.oracle.rounding import Rounding
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import HEAD_SIZE
from gradgate.parity.references.registry import Expected, reference
from gradgate.parity.rounded.wkv import ChunkedWkv

AXES = {"positions": "B _", "*": "BT HN"} | dict.fromkeys(
    ("state", "final_state", "dstate", "dfinal_state"), "B H _ _"
)


@reference(AXES, internal=("trace",))
def wkv_forward(
    r: Array,
    w: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    positions: Array,
    span: int,
    state: Array | None,
    rounding: Rounding | None = None,
) -> Expected:
    r, w, k, v, a, b = by_head(positions, r, w, k, v, a, b)
    initial = _state(state, r)
    if rounding:
        y, final = ChunkedWkv(r, w, k, v, a, b, positions, rounding, span).forward(initial)
    else:
        y, states = wkv.wkv_forward(r, w, k, v, a, b, initial, positions)
        final = states[-1].copy()
    return {"y": y.reshape(positions.size, -1)} | ({} if state is None else {"final_state": final})


@reference(AXES)
def wkv_backward(
    dy: Array,
    r: Array,
    w: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    positions: Array,
    span: int,
    state: Array | None,
    dfinal_state: Array | None,
    rounding: Rounding | None = None,
) -> Expected:
    dy, r, w, k, v, a, b = by_head(positions, dy, r, w, k, v, a, b)
    initial, dfinal = _state(state, r), _state(dfinal_state, r)
    if rounding:
        chunked = ChunkedWkv(r, w, k, v, a, b, positions, rounding, span)
        chunked.forward(initial)
        *grads, dstate = chunked.backward(dy, dfinal)
    else:
        _, states = wkv.wkv_forward(r, w, k, v, a, b, initial, positions)
        *grads, dstate = wkv.wkv_backward(dy, dfinal, states, r, w, k, v, a, b, positions)
    expected = {
        f"d{c}": d.reshape(positions.size, -1) for c, d in zip("rwkvab", grads, strict=True)
    }
    return expected | ({} if state is None else {"dstate": dstate})


def by_head(positions: Array, *tensors: Array) -> list[Array]:
    """Each (rows,C) -> (B,T,H,N)."""
    return [x.reshape(*positions.shape, -1, HEAD_SIZE) for x in tensors]


def _state(given: Array | None, r: Array) -> Array:
    B, _, H, N = r.shape
    return np.zeros((B, H, N, N)) if given is None else given
