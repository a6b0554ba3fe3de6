"""Attention when generating: each row's new queries read its own cached keys and values."""

import numpy as np

from gradgate.oracle.blocks.context import Context
from gradgate.oracle.ops.attention import attention_forward, within_window
from gradgate.oracle.ops.moba import select_blocks
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.layers import Attention


def extend(k: Array, v: Array, spec: Attention, context: Context) -> None:
    """Append k and v (B,T,G,N) to the rows' caches, and drop what these tokens no longer see.

    For MoBA, a cache also has the mean key of each whole block.
    """
    for cache, new_k, new_v in zip(context.caches, k, v, strict=True):
        keys, values, means = cache.get(spec.o.module, (new_k[:0],) * 3)
        first = max(len(keys) + 1 - spec.window, 0) if spec.window else 0
        keys, values = np.vstack([keys[first:], new_k]), np.vstack([values[first:], new_v])
        if spec.top_k:
            blocks = keys[len(means) * spec.chunk : len(keys) // spec.chunk * spec.chunk]
            means = np.vstack([means, blocks.reshape(-1, spec.chunk, *k.shape[2:]).mean(axis=1)])
        cache[spec.o.module] = keys, values, means


def attend(q: Array, spec: Attention, context: Context) -> Array:
    """q (B,T,H,N), whose own keys are the last in the caches -> y (B,T,H,N)."""
    owner = (spec.kv_from or spec).o.module
    rows = zip(q, context.positions, context.caches, strict=True)
    return np.stack([_attend(own, at, spec, *cache[owner]) for own, at, cache in rows])


def _attend(q: Array, positions: Array, spec: Attention, k: Array, v: Array, means: Array) -> Array:
    """One row: q (T,H,N), positions (T,), k and v (S,G,N), means (blocks,G,N) -> y (T,H,N)."""
    T, H, N = q.shape
    # The query heads of a group stand where a batch would, so k and v need not be repeated.
    q = q.reshape(T, -1, spec.group, N).transpose(2, 0, 1, 3)
    key_positions = positions[-1] - np.arange(len(k))[::-1]
    visible = within_window(positions[:, None] - key_positions, spec.window)
    if spec.top_k:
        blocks = positions // spec.chunk, key_positions // spec.chunk
        visible = visible & _in_blocks(q, means, *blocks, spec.top_k)
    y, _ = attention_forward(q, k[None], v[None], visible)
    return y.transpose(1, 2, 0, 3).reshape(T, H, N)


def _in_blocks(q: Array, means: Array, own: Array, key_blocks: Array, top_k: int) -> Array:
    """Whether each key lies in a query's `own` block or in one that it selects: (group,G,T,S)."""
    scores = np.einsum("gthn,bhn->ghtb", q, means)
    scores = np.where(np.arange(len(means)) < own[:, None], scores, -np.inf)
    selected = select_blocks(scores, top_k)
    return (selected[..., None] == key_blocks).any(axis=-2) | (own[:, None] == key_blocks)
