"""A linear layer without bias."""

from gradgate.oracle.ops.hooks import replaceable
from gradgate.oracle.spec.arrays import Array


@replaceable
def matmul(a: Array, b: Array) -> Array:
    return a @ b


def linear_forward(x: Array, weight: Array) -> Array:
    """x (..., in), weight (out, in) -> y (..., out)."""
    return matmul(_rows(x), weight.T).reshape(*x.shape[:-1], len(weight))


def linear_backward(dy: Array, x: Array, weight: Array) -> tuple[Array, Array]:
    """-> dx, dweight."""
    return frozen_linear_backward(dy, weight), matmul(_rows(dy).T, _rows(x))


def frozen_linear_backward(dy: Array, weight: Array) -> Array:
    """-> dx alone."""
    return linear_forward(dy, weight.T)


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])
