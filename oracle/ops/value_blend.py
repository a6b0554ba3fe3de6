"""RWKV-7's value residual: later blocks blend their value with the first block's."""

from gradgate.oracle.ops.activations import sigmoid_backward, sigmoid_forward
from gradgate.oracle.ops.shapes import sum_like
from gradgate.oracle.spec.arrays import Array


def value_blend_forward(v: Array, v_first: Array, gate: Array, bias: Array) -> Array:
    """v, v_first, gate (B,T,C), bias (1,1,C) -> y (B,T,C)."""
    return v + (v_first - v) * sigmoid_forward(bias + gate)


def value_blend_backward(
    dy: Array, v: Array, v_first: Array, gate: Array, bias: Array
) -> tuple[Array, Array, Array, Array]:
    """-> dv, dv_first, dgate, dbias."""
    share = sigmoid_forward(bias + gate)
    dgate = sigmoid_backward(dy * (v_first - v), share)
    return dy * (1 - share), dy * share, dgate, sum_like(dgate, bias)
