"""What a LoRA adapter adds to a linear layer's output: scale · x Aᵀ Bᵀ."""

from gradgate.oracle.ops.linear import linear_backward, linear_forward
from gradgate.oracle.spec.arrays import Array


def lora_forward(x: Array, a: Array, b: Array, scale: float) -> Array:
    """x (..., in), a (rank, in), b (out, rank) -> y (..., out)."""
    return linear_forward(scale * linear_forward(x, a), b)


def lora_backward(
    dy: Array, x: Array, a: Array, b: Array, scale: float
) -> tuple[Array, Array, Array]:
    """-> dx, da, db."""
    dhidden, db = linear_backward(dy, scale * linear_forward(x, a), b)
    dx, da = linear_backward(scale * dhidden, x, a)
    return dx, da, db
