"""LayerNorm over the last axis. On (B,T,H,N) with weights (H,N) it is a group norm."""

import numpy as np

from gradgate.oracle.ops.shapes import sum_like
from gradgate.oracle.spec.arrays import Array

EPS = 1e-5


def layer_norm_forward(x: Array, weight: Array, bias: Array, eps: float = EPS) -> Array:
    unit, _ = _standardise(x, eps)
    return unit * weight + bias


def layer_norm_backward(
    dy: Array, x: Array, weight: Array, eps: float = EPS
) -> tuple[Array, Array, Array]:
    """-> dx, dweight, dbias."""
    unit, deviation = _standardise(x, eps)
    dunit = dy * weight
    # Shifting or stretching x leaves `unit` alone, so those two directions get no gradient.
    shift = dunit.mean(axis=-1, keepdims=True)
    stretch = (dunit * unit).mean(axis=-1, keepdims=True)
    dx = (dunit - shift - stretch * unit) / deviation
    return dx, sum_like(dy * unit, weight), sum_like(dy, weight)


def _standardise(x: Array, eps: float) -> tuple[Array, Array]:
    centred = x - x.sum(axis=-1, keepdims=True) / x.shape[-1]
    deviation = np.sqrt(np.vecdot(centred, centred)[..., None] / x.shape[-1] + eps)
    return centred / deviation, deviation
