"""Soft-capping, which keeps logits within ±cap. A cap of 0 is none."""

import numpy as np

from gradgate.oracle.spec.arrays import Array


def soft_cap_forward(x: Array, cap: float) -> Array:
    return cap * np.tanh(x / cap) if cap else x


def soft_cap_backward(dy: Array, y: Array, cap: float) -> Array:
    return dy * (1 - (y / cap) ** 2) if cap else dy
