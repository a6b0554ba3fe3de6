"""Scaling vectors to length 1 along the last axis."""

import numpy as np

from gradgate.oracle.spec.arrays import Array

SHORTEST = 1e-12


def unit_length_forward(x: Array) -> Array:
    return x / np.maximum(_length(x), SHORTEST)


def unit_length_backward(dy: Array, x: Array) -> Array:
    length = _length(x)
    y = unit_length_forward(x)
    # Growing x along itself changes nothing, unless x is so short that the divisor is constant.
    along = (dy * y).sum(axis=-1, keepdims=True) * (length > SHORTEST)
    return (dy - along * y) / np.maximum(length, SHORTEST)


def _length(x: Array) -> Array:
    return np.sqrt(np.vecdot(x, x))[..., None]
