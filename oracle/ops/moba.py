"""MoBA: each query picks the earlier blocks of keys that it will attend to.

Blocks of `chunk` tokens are counted from each document's start. The choice passes no gradient,
so there is no backward.
"""

from itertools import pairwise

import numpy as np

from gradgate.oracle.ops.attention import causal_mask
from gradgate.oracle.spec.arrays import Array

NO_BLOCK = -1


def block_scores(q: Array, k: Array, positions: Array, chunk: int) -> Array:
    """q, k (B,T,H,N) -> scores (B,T,H,blocks): q · the block's mean key, -inf unless earlier."""
    B, T, H, _ = q.shape
    scores = np.full((B, T, H, -(-T // chunk)), -np.inf, q.dtype)
    for row in range(B):
        for start, end in pairwise([*np.flatnonzero(positions[row] == 0), T]):
            for block, stop in enumerate(range(start + chunk, end, chunk)):
                mean_key = k[row, stop - chunk : stop].mean(axis=0)
                scores[row, stop:end, :, block] = (q[row, stop:end] * mean_key).sum(axis=-1)
    return scores


def select_blocks(scores: Array, top_k: int) -> Array:
    """-> selected (B,T,H,min(top_k, blocks)): the best blocks first, then NO_BLOCK.

    Ties go to the earlier block.
    """
    best = np.argsort(-scores, axis=-1, kind="stable")[..., :top_k]
    return np.where(np.take_along_axis(scores, best, axis=-1) > -np.inf, best, NO_BLOCK)


def moba_mask(selected: Array, positions: Array, chunk: int) -> Array:
    """-> visible (B,H,T,T): the causal part of the own block, and all of each selected one."""
    block = positions // chunk
    key_block = block[:, None, None, :]
    wanted = key_block == block[:, None, :, None]
    for choice in selected.transpose(3, 0, 2, 1):
        wanted = wanted | (key_block == choice[..., None])
    return wanted & causal_mask(positions)
