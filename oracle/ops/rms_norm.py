"""RMSNorm over the last axis. On (B,T,H,N) with a weight (N,) it normalises each head."""

import numpy as np

from gradgate.oracle.ops.shapes import sum_like
from gradgate.oracle.spec.arrays import Array


def rms_norm_forward(x: Array, weight: Array, eps: float) -> Array:
    return x / _rms(x, eps) * weight


def rms_norm_backward(dy: Array, x: Array, weight: Array, eps: float) -> tuple[Array, Array]:
    """-> dx, dweight."""
    rms = _rms(x, eps)
    unit, dunit = x / rms, dy * weight
    # Stretching x leaves `unit` alone, so that direction gets no gradient.
    stretch = (dunit * unit).mean(axis=-1, keepdims=True)
    return (dunit - stretch * unit) / rms, sum_like(dy * unit, weight)


def _rms(x: Array, eps: float) -> Array:
    return np.sqrt((x * x).mean(axis=-1, keepdims=True) + eps)
