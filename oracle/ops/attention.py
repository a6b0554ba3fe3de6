"""Softmax attention under an explicit mask, and the sharing of key/value heads."""

import numpy as np

from gradgate.oracle.ops.hooks import replaceable
from gradgate.oracle.ops.linear import matmul
from gradgate.oracle.spec.arrays import Array


def causal_mask(positions: Array, window: int = 0) -> Array:
    """positions (B,T) -> visible (B,1,T,T): each query sees its document up to itself.

    With a `window`, it sees only the last so many tokens.
    """
    time = np.arange(positions.shape[1])
    behind = time[:, None] - time
    return within_window(behind, window) & (behind <= positions[:, None, :, None])


def within_window(behind: Array, window: int) -> Array:
    """Whether a query sees a key of its document that lies so many tokens behind it."""
    return (behind >= 0) & (behind < (window or np.inf))


def attention_forward(q: Array, k: Array, v: Array, visible: Array) -> tuple[Array, Array]:
    """q, k, v (B,T,H,N), visible (B,H,T,T) or (B,1,T,T) -> y (B,T,H,N), saved p (B,H,T,T)."""
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    scores = np.where(visible, matmul(q, k.mT) * q.shape[-1] ** -0.5, -np.inf)
    p = np.exp(scores - scores.max(axis=-1, keepdims=True))
    p /= p.sum(axis=-1, keepdims=True)
    return matmul(p, v).swapaxes(1, 2), p


@replaceable
def attention_backward(
    dy: Array, p: Array, q: Array, k: Array, v: Array
) -> tuple[Array, Array, Array]:
    """-> dq, dk, dv. Hidden keys have p = 0, so the mask is not needed again."""
    dy, q, k, v = (x.swapaxes(1, 2) for x in (dy, q, k, v))
    dp = matmul(dy, v.mT)
    # A row of p sums to 1, so a score gains only by as much as its dp beats the row's mean.
    dscores = p * (dp - (p * dp).sum(axis=-1, keepdims=True)) * q.shape[-1] ** -0.5
    dq, dk, dv = matmul(dscores, k), matmul(dscores.mT, q), matmul(p.mT, dy)
    return dq.swapaxes(1, 2), dk.swapaxes(1, 2), dv.swapaxes(1, 2)


def share_heads_forward(k: Array, group: int) -> Array:
    """k or v (B,T,G,N) -> (B,T,G·group,N): each head serves `group` neighbouring query heads."""
    return k.repeat(group, axis=-2)


def share_heads_backward(dk: Array, group: int) -> Array:
    """(B,T,G·group,N) -> (B,T,G,N)."""
    return dk.reshape(*dk.shape[:-2], -1, group, dk.shape[-1]).sum(axis=-2)
