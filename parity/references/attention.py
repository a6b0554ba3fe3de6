"""References for attention, its key/value cache and MoBA's selection."""

from collections.abc import Mapping

import numpy as np

from oracle.ops import attention, moba
from oracle.rounding import Rounding, exact
from oracle.spec.arrays import Array
from oracle.spec.config import HEAD_SIZE
from parity import bounds
from parity.references.registry import Expected, Versus, reference
from parity.rounded.attention import BlockwiseAttention
from parity.sampling import Geometry

# Beyond this, T x T masks are too large, and the blockwise form without rounding is the truth.
LONGEST_DENSE = 2048

AXES = {"positions": "B _", "selected": "B _ H _", "qkv": "BT 3HN", "*": "BT HN"}


@reference(AXES, internal=("log_total", "queries", "firsts", "starts", "places"))
def attention_forward(
    qkv: Array,
    positions: Array,
    selected: Array | None,
    chunk: int,
    N: int,
    group: int,
    rounding: Rounding | None = None,
) -> Expected:
    q, k, v = _unpack(qkv, positions, N, group)
    if rounding or positions.shape[1] > LONGEST_DENSE:
        y = BlockwiseAttention(q, k, v, positions, selected, chunk, rounding or exact).forward()
    else:
        y, _ = attention.attention_forward(q, k, v, _visible(positions, selected, chunk))
    return {"y": y.reshape(positions.size, -1)}


@reference(AXES | {"out": "BT 3HN"})
def attention_backward(
    dy: Array,
    qkv: Array,
    positions: Array,
    selected: Array | None,
    chunk: int,
    N: int,
    group: int,
    rounding: Rounding | None = None,
) -> Expected:
    q, k, v = _unpack(qkv, positions, N, group)
    dy = dy.reshape(q.shape)
    if rounding or positions.shape[1] > LONGEST_DENSE:
        blockwise = BlockwiseAttention(q, k, v, positions, selected, chunk, rounding or exact)
        grads = blockwise.backward(dy, blockwise.forward())
    else:
        _, p = attention.attention_forward(q, k, v, _visible(positions, selected, chunk))
        grads = attention.attention_backward(dy, p, q, k, v)
    dk, dv = (attention.share_heads_backward(d, group) for d in grads[1:])
    return {"out": np.concatenate([grads[0], dk, dv], axis=2).reshape(qkv.shape)}


@reference({})
def cache_append(qkv: Array, positions: Array, cache: Array) -> Expected:
    appended = cache.copy()
    appended[positions[0]] = qkv[:, -cache.shape[1] :]
    return {"cache": appended}


@reference({})
def cached_attention(qkv: Array, positions: Array, cache: Array, N: int, group: int) -> Expected:
    q, _, _ = _unpack(qkv, positions, N, group)
    kept = np.split(cache.reshape(1, len(cache), -1, N), 2, axis=2)
    k, v = (attention.share_heads_forward(x, group) for x in kept)
    y, _ = attention.attention_forward(q, k, v, np.arange(len(cache)) <= positions.T)
    return {"out": y.reshape(len(qkv), -1)}


@reference(AXES | {"out": "B _ H _"})
def moba_select(
    qkv: Array, positions: Array, chunk: int, top_k: int, written: Mapping[str, Array]
) -> Expected:
    """Compares the scores of the chosen blocks, not their numbers, so a near-tie may go either way.

    A block that is repeated, or that is not an earlier one, gets NaN, as does a place left empty.
    """
    q, k, _ = _unpack(qkv, positions)
    scores = moba.block_scores(q, k, positions, chunk)
    too_few = max(top_k - scores.shape[-1], 0)
    scores = np.pad(scores, [(0, 0)] * 3 + [(0, too_few)], constant_values=-np.inf)
    best = -np.sort(-scores, axis=-1)[..., :top_k]

    chosen = np.sort(written["out"], axis=-1)
    empty = chosen == moba.NO_BLOCK
    got = np.take_along_axis(scores, chosen.clip(0, scores.shape[-1] - 1), axis=-1)
    repeated = np.diff(chosen, axis=-1, prepend=moba.NO_BLOCK) <= 0
    invalid = repeated | (chosen >= scores.shape[-1]) | np.isinf(got)
    got = -np.sort(-np.where(empty, -np.inf, np.where(invalid, np.nan, got)), axis=-1)

    unfilled = np.isinf(best)
    got = np.where(unfilled & np.isinf(got), 0, got)
    got[unfilled & (got != 0)] = np.nan
    return {"out": Versus(np.where(unfilled, 0, best), bounds.SELECTION, got=got)}


def _unpack(qkv: Array, positions: Array, N: int = HEAD_SIZE, group: int = 1) -> list[Array]:
    """-> q, k, v, each (B,T,H,N)."""
    q, k, v = Geometry(N=N, group=group).heads_of(qkv.reshape(*positions.shape, -1))
    return [q, *(attention.share_heads_forward(x, group) for x in (k, v))]


def _visible(positions: Array, selected: Array | None, chunk: int) -> Array:
    if selected is None:
        return attention.causal_mask(positions)
    return moba.moba_mask(selected, positions, chunk)
