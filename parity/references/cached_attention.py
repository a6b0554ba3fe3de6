"""References for the key/value cache."""

import numpy as np

from gradgate.oracle.ops import attention
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.references.attention import split_qkv
from gradgate.parity.references.registry import Expected, reference


@reference({})
def cache_append(qkv: Array, positions: Array, cache: Array) -> Expected:
    appended = cache.copy()
    appended[positions[0]] = qkv[:, -cache.shape[1] :]
    return {"cache": appended}


@reference({})
def cached_attention(qkv: Array, positions: Array, cache: Array, N: int, group: int) -> Expected:
    q, _, _ = split_qkv(qkv, positions, N, group)
    kept = np.split(cache.reshape(1, len(cache), -1, N), 2, axis=2)
    k, v = (attention.share_heads_forward(x, group) for x in kept)
    y, _ = attention.attention_forward(q, k, v, np.arange(len(cache)) <= positions.T)
    return {"out": y.reshape(len(qkv), -1)}
