"""Scaling vectors along the last axis to a length of almost 1: x / √(|x|² + ε)."""

import numpy as np

from gradgate.oracle.spec.arrays import Array

EPS = 1e-6


def l2_norm_forward(x: Array) -> Array:
    return x / _length(x)


def l2_norm_backward(dy: Array, x: Array) -> Array:
    y = l2_norm_forward(x)
    return (dy - (dy * y).sum(axis=-1, keepdims=True) * y) / _length(x)


def _length(x: Array) -> Array:
    return np.sqrt((x * x).sum(axis=-1, keepdims=True) + EPS)
