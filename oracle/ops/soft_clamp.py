"""The soft clamp that keeps w below -1/2, and so the decay exp(-exp(w)) above 0.545."""

import numpy as np

from gradgate.oracle.ops.activations import sigmoid_forward
from gradgate.oracle.spec.arrays import Array


def soft_clamp_forward(u: Array) -> Array:
    """w = -softplus(-u) - 1/2."""
    return -np.logaddexp(0, -u) - 0.5


def soft_clamp_backward(dw: Array, u: Array) -> Array:
    return dw * sigmoid_forward(-u)
