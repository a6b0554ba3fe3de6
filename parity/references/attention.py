"""References for attention and for MoBA's selection."""

from collections.abc import Mapping

import numpy as np

from oracle.ops import attention, moba
from oracle.rounding import Rounding, exact
from oracle.spec.arrays import Array
from oracle.spec.config import HEAD_SIZE
from parity import bounds
from parity.references.registry import Expected, Versus, reference
from parity.rounded.attention import BlockwiseAttention

# Beyond this, T x T masks are too large, and the blockwise form without rounding is the truth.
LONGEST_DENSE = 2048

AXES = {"positions": "B _", "selected": "B _ H _", "qkv": "BT 3HN", "*": "BT HN"}


@reference(AXES, internal=("log_total",))
def attention_forward(
    qkv: Array,
    positions: Array,
    selected: Array | None,
    chunk: int,
    rounding: Rounding | None = None,
) -> Expected:
    q, k, v = _unpack(qkv, positions)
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
    rounding: Rounding | None = None,
) -> Expected:
    q, k, v = _unpack(qkv, positions)
    dy = dy.reshape(q.shape)
    if rounding or positions.shape[1] > LONGEST_DENSE:
        blockwise = BlockwiseAttention(q, k, v, positions, selected, chunk, rounding or exact)
        grads = blockwise.backward(dy, blockwise.forward())
    else:
        _, p = attention.attention_forward(q, k, v, _visible(positions, selected, chunk))
        grads = attention.attention_backward(dy, p, q, k, v)
    return {"out": np.stack(grads, axis=2).reshape(qkv.shape)}


@reference(AXES | {"out": "B _ H _"})
def moba_select(
    qkv: Array, positions: Array, chunk: int, top_k: int, written: Mapping[str, Array]
) -> Expected:
    """Compares the scores of the chosen blocks, not their numbers, so a near-tie may go either way.

    A block that is repeated, or that is not an earlier one, gets NaN, as does a place left empty.
    """
    q, k, _ = _unpack(qkv, positions)
    scores = moba.block_scores(q, k, positions, chunk)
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


def _unpack(qkv: Array, positions: Array) -> tuple[Array, Array, Array]:
    parts = qkv.reshape(*positions.shape, 3, -1, HEAD_SIZE)
    return parts[:, :, 0], parts[:, :, 1], parts[:, :, 2]


def _visible(positions: Array, selected: Array | None, chunk: int) -> Array:
    if selected is None:
        return attention.causal_mask(positions)
    return moba.moba_mask(selected, positions, chunk)
