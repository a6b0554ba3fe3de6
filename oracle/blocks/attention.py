"""Causal self-attention, with G key/value heads for H query heads: dense, MoBA or from a cache."""

from typing import NamedTuple

import numpy as np

from gradgate.oracle.blocks.context import Context
from gradgate.oracle.blocks.modules import Modules
from gradgate.oracle.ops.attention import (
    attention_backward,
    attention_forward,
    causal_mask,
    share_heads_backward,
    share_heads_forward,
)
from gradgate.oracle.ops.moba import block_scores, moba_mask, select_blocks
from gradgate.oracle.ops.rope import rope_backward, rope_forward, rope_tables
from gradgate.oracle.ops.shapes import merge_heads, split_heads
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.layers import Attention


class Saved(NamedTuple):
    x: Array
    raw_q: Array
    raw_k: Array
    q: Array
    k: Array
    v: Array
    probabilities: Array
    out: Array


def forward(x: Array, spec: Attention, m: Modules, context: Context) -> tuple[Array, Saved]:
    q, k, v = (split_heads(m.linear(z, x), spec.head_size) for z in (spec.q, spec.k, spec.v))
    raw_q, raw_k = q, k
    if spec.qk_norms:
        q, k = map(m.norm, spec.qk_norms, (q, k))
    if spec.rope:
        cos, sin = rope_tables(context.positions, spec.rope, spec.head_size)
        q, k = rope_forward(q, cos, sin), rope_forward(k, cos, sin)
    if context.cache is not None:  # there is no backward through it
        past_k, past_v = context.cache.get(spec, (k[:, :0], v[:, :0]))
        k, v = context.cache[spec] = np.hstack([past_k, k]), np.hstack([past_v, v])
    k, v = share_heads_forward(k, spec.group), share_heads_forward(v, spec.group)
    heads, probabilities = attention_forward(q, k, v, _visible(q, k, spec, context))
    out = merge_heads(heads)
    return m.linear(spec.o, out), Saved(x, raw_q, raw_k, q, k, v, probabilities, out)


def backward(dy: Array, s: Saved, spec: Attention, m: Modules, context: Context) -> Array:
    dheads = split_heads(m.linear_backward(spec.o, dy, s.out), spec.head_size)
    dq, dk, dv = attention_backward(dheads, s.probabilities, s.q, s.k, s.v)
    dk, dv = share_heads_backward(dk, spec.group), share_heads_backward(dv, spec.group)
    if spec.rope:
        cos, sin = rope_tables(context.positions, spec.rope, spec.head_size)
        dq, dk = rope_backward(dq, cos, sin), rope_backward(dk, cos, sin)
    if spec.qk_norms:
        dq, dk = map(m.norm_backward, spec.qk_norms, (dq, dk), (s.raw_q, s.raw_k))
    return (
        m.linear_backward(spec.q, merge_heads(dq), s.x)
        + m.linear_backward(spec.k, merge_heads(dk), s.x)
        + m.linear_backward(spec.v, merge_heads(dv), s.x)
    )


def _visible(q: Array, k: Array, spec: Attention, context: Context) -> Array:
    """The mask of the keys that each query sees."""
    positions = context.positions
    if context.cache is not None:
        return np.arange(k.shape[1]) <= positions[0, :, None]
    if not spec.top_k:
        return causal_mask(positions)
    selected = context.selections.get(spec)
    if selected is None:
        selected = select_blocks(block_scores(q, k, positions, spec.chunk), spec.top_k)
    return moba_mask(selected, positions, spec.chunk)
