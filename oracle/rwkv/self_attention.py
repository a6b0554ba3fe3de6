"""RWKV-X's attention layer, dense or with MoBA's block selection."""

from typing import NamedTuple

import numpy as np

from gradgate.oracle.ops.attention import attention_backward, attention_forward, causal_mask
from gradgate.oracle.ops.linear import linear_backward, linear_forward
from gradgate.oracle.ops.moba import block_scores, moba_mask, select_blocks
from gradgate.oracle.ops.shapes import merge_heads, split_heads
from gradgate.oracle.spec.arrays import Array, Grads, Weights
from gradgate.oracle.spec.config import RwkvConfig

QKV = ("receptance.weight", "key.weight", "value.weight")


class AttentionSaved(NamedTuple):
    x: Array
    q: Array
    k: Array
    v: Array
    selected: Array | None
    probabilities: Array
    out: Array


def self_attention_forward(
    x: Array, positions: Array, p: Weights, config: RwkvConfig, selected: Array | None = None
) -> tuple[Array, AttentionSaved]:
    """x (B,T,C) -> (B,T,C). `selected` stands in for MoBA's own choice of blocks."""
    q, k, v = (split_heads(linear_forward(x, p[name])) for name in QKV)
    if config.top_k == 0:
        visible = causal_mask(positions)
    else:
        if selected is None:
            selected = select_blocks(block_scores(q, k, positions, config.chunk), config.top_k)
        visible = moba_mask(selected, positions, config.chunk)
    heads, probabilities = attention_forward(q, k, v, visible)
    out = merge_heads(heads)
    saved = AttentionSaved(x, q, k, v, selected, probabilities, out)
    return linear_forward(out, p["output.weight"]), saved


def self_attention_backward(dy: Array, s: AttentionSaved, p: Weights) -> tuple[Array, Grads]:
    """-> dx, grads."""
    grads = {}
    dout, grads["output.weight"] = linear_backward(dy, s.out, p["output.weight"])
    dqkv = attention_backward(split_heads(dout), s.probabilities, s.q, s.k, s.v)
    dx = np.zeros_like(s.x)
    for name, d in zip(QKV, dqkv, strict=True):
        dinput, grads[name] = linear_backward(merge_heads(d), s.x, p[name])
        dx += dinput
    return dx, grads
