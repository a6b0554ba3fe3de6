"""Moving between channels and heads, and undoing a broadcast."""

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.layers import HEAD_SIZE


def split_heads(x: Array, N: int = HEAD_SIZE) -> Array:
    """(..., C) -> (..., H, N)."""
    return x.reshape(*x.shape[:-1], -1, N)


def merge_heads(x: Array) -> Array:
    """(..., H, N) -> (..., C)."""
    return x.reshape(*x.shape[:-2], -1)


def sum_like(dy: Array, parameter: Array) -> Array:
    """Sum the tokens' gradients into the shape of a parameter that they all share."""
    total: Array = dy.reshape(-1, parameter.size).sum(axis=0)
    return total.reshape(parameter.shape)
