"""The gated delta rule's two numbers for each token and head: β, and the log-decay g."""

import numpy as np

from gradgate.oracle.ops.activations import sigmoid_forward
from gradgate.oracle.ops.shapes import sum_like
from gradgate.oracle.spec.arrays import Array


def delta_gates_forward(b: Array, a: Array, a_log: Array, dt_bias: Array) -> tuple[Array, Array]:
    """b, a (..., H), a_log, dt_bias (H) -> β in (0, 1), and g < 0, which has no lower bound."""
    return sigmoid_forward(b), -np.exp(a_log) * np.logaddexp(0, a + dt_bias)


def delta_gates_backward(
    dbeta: Array, dg: Array, b: Array, a: Array, a_log: Array, dt_bias: Array
) -> tuple[Array, Array, Array, Array]:
    """-> db, da, da_log, ddt_bias."""
    beta, g = delta_gates_forward(b, a, a_log, dt_bias)
    da = -dg * np.exp(a_log) * sigmoid_forward(a + dt_bias)
    return dbeta * beta * sigmoid_forward(-b), da, sum_like(dg * g, a_log), sum_like(da, dt_bias)
