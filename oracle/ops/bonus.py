"""RWKV-7's bonus: a token reads its own value directly, past the state."""

from gradgate.oracle.ops.shapes import sum_like
from gradgate.oracle.spec.arrays import Array


def bonus_forward(r: Array, k: Array, v: Array, r_k: Array) -> Array:
    """r, k, v (B,T,H,N), r_k (H,N) -> y (B,T,H,N)."""
    return (r * k * r_k).sum(axis=-1, keepdims=True) * v


def bonus_backward(
    dy: Array, r: Array, k: Array, v: Array, r_k: Array
) -> tuple[Array, Array, Array, Array]:
    """-> dr, dk, dv, dr_k."""
    score = (r * k * r_k).sum(axis=-1, keepdims=True)
    dscore = (dy * v).sum(axis=-1, keepdims=True)
    return dscore * k * r_k, dscore * r * r_k, dy * score, sum_like(dscore * r * k, r_k)
