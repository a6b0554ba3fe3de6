"""A low-rank projection: activation(x @ down) @ up."""

from gradgate.oracle.ops.activations import ACTIVATIONS
from gradgate.oracle.ops.hooks import replaceable
from gradgate.oracle.ops.linear import linear_backward, linear_forward
from gradgate.oracle.spec.arrays import Array


def low_rank_forward(x: Array, down: Array, up: Array, activation: str) -> tuple[Array, Array]:
    """x (B,T,C), down (C,D), up (D,C) -> y (B,T,C), saved hidden (B,T,D)."""
    activate, _ = ACTIVATIONS[activation]
    hidden = activate(linear_forward(x, down.T))
    return linear_forward(hidden, up.T), hidden


@replaceable
def low_rank_backward(
    dy: Array, hidden: Array, x: Array, down: Array, up: Array, activation: str
) -> tuple[Array, Array, Array]:
    """-> dx, ddown, dup."""
    _, activate_backward = ACTIVATIONS[activation]
    dhidden, dup = linear_backward(dy, hidden, up.T)
    dx, ddown = linear_backward(activate_backward(dhidden, hidden), x, down.T)
    return dx, ddown.T, dup.T
