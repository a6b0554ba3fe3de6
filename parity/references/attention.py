"""References for attention, dense or over the blocks that MoBA selected."""

import numpy as np

from gradgate.oracle.ops import attention, moba
from gradgate.oracle.rounding import Rounding, exact
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import HEAD_SIZE
from gradgate.parity.compare.sampling import Geometry
from gradgate.parity.references.registry import Expected, reference
from gradgate.parity.rounded.attention import BlockwiseAttention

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
    q, k, v = split_qkv(qkv, positions, N, group)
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
    q, k, v = split_qkv(qkv, positions, N, group)
    dy = dy.reshape(q.shape)
    if rounding or positions.shape[1] > LONGEST_DENSE:
        blockwise = BlockwiseAttention(q, k, v, positions, selected, chunk, rounding or exact)
        grads = blockwise.backward(dy, blockwise.forward())
    else:
        _, p = attention.attention_forward(q, k, v, _visible(positions, selected, chunk))
        grads = attention.attention_backward(dy, p, q, k, v)
    dk, dv = (attention.share_heads_backward(d, group) for d in grads[1:])
    return {"out": np.concatenate([grads[0], dk, dv], axis=2).reshape(qkv.shape)}


def split_qkv(qkv: Array, positions: Array, N: int = HEAD_SIZE, group: int = 1) -> list[Array]:
    """-> q, k, v, each (B,T,H,N): a shared head is repeated."""
    q, k, v = Geometry(N=N, group=group).heads_of(qkv.reshape(*positions.shape, -1))
    return [q, *(attention.share_heads_forward(x, group) for x in (k, v))]


def _visible(positions: Array, selected: Array | None, chunk: int) -> Array:
    if selected is None:
        return attention.causal_mask(positions)
    return moba.moba_mask(selected, positions, chunk)
