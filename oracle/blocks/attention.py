"""Causal self-attention, with G key/value heads for H query heads: dense, MoBA or from a cache."""

from typing import NamedTuple

import numpy as np

from gradgate.oracle.blocks import kv_cache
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
from gradgate.oracle.ops.rms_norm import rms_norm_backward, rms_norm_forward
from gradgate.oracle.ops.rope import query_tables, rope_backward, rope_forward, rope_tables
from gradgate.oracle.ops.shapes import merge_heads, split_heads
from gradgate.oracle.ops.swiglu import swiglu_backward, swiglu_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.layers import Attention

Q, K = 0, 1  # among the `qk_norms`


class Saved(NamedTuple):
    x: Array
    raw: Array  # the heads of all projections, (B,T,heads,N)
    q: Array
    k: Array
    v: Array
    probabilities: Array
    attended: Array
    out: Array


def forward(x: Array, spec: Attention, m: Modules, context: Context) -> tuple[Array, Saved]:
    raw = split_heads(m.linears(spec.inputs, x), spec.head_size)
    q, gate, k, v = (raw[:, :, heads] for heads in spec.places)
    q = _prepare(Q, q, spec, m, context)
    if not spec.kv_from:
        k = _prepare(K, k, spec, m, context)
        v = rms_norm_forward(v, *_v_norm(spec, v)) if spec.v_norm else v
        if context.caches:
            kv_cache.extend(k, v, spec, context)
        else:
            context.kv[spec] = k, v
    if context.caches:
        attended, probabilities = kv_cache.attend(q, spec, context), np.empty(0)
    else:
        k, v = (share_heads_forward(z, spec.group) for z in context.kv[spec.kv_from or spec])
        attended, probabilities = attention_forward(q, k, v, _visible(q, k, spec, context))
    out = merge_heads(swiglu_forward(gate, attended, "sigmoid") if spec.gated else attended)
    return m.linear(spec.o, out), Saved(x, raw, q, k, v, probabilities, attended, out)


def backward(dy: Array, s: Saved, spec: Attention, m: Modules, context: Context) -> Array:
    at, draw = spec.places, np.zeros_like(s.raw)
    q, gate, k, v = (s.raw[:, :, heads] for heads in at)
    dattended = split_heads(m.linear_backward(spec.o, dy, s.out), spec.head_size)
    if spec.gated:
        draw[:, :, at.gate], dattended = swiglu_backward(dattended, gate, s.attended, "sigmoid")
    dq, *dkv = attention_backward(dattended, s.probabilities, s.q, s.k, s.v)
    draw[:, :, at.q] = _prepare_backward(Q, dq, q, spec, m, context)
    owner = spec.kv_from or spec
    context.dkv[owner] = context.dkv.get(owner, 0) + share_heads_backward(np.stack(dkv), spec.group)
    if not spec.kv_from:
        dk, dv = context.dkv.pop(spec)
        draw[:, :, at.k] = _prepare_backward(K, dk, k, spec, m, context)
        draw[:, :, at.v] += rms_norm_backward(dv, v, *_v_norm(spec, v))[0] if spec.v_norm else dv
    return m.linears_backward(spec.inputs, merge_heads(draw), s.x)


def _prepare(part: int, x: Array, spec: Attention, m: Modules, context: Context) -> Array:
    """Normalise and rotate the heads of q or of k."""
    if spec.qk_norms:
        norm = spec.qk_norms[part]
        x = m.norm(norm, x.reshape(-1, norm.width)).reshape(x.shape)
    return rope_forward(x, *_tables(part, spec, context)) if spec.rope else x


def _prepare_backward(
    part: int, dy: Array, x: Array, spec: Attention, m: Modules, context: Context
) -> Array:
    dx = rope_backward(dy, *_tables(part, spec, context)) if spec.rope else dy
    if spec.qk_norms:
        norm = spec.qk_norms[part]
        dx = m.norm_backward(norm, *(z.reshape(-1, norm.width) for z in (dx, x))).reshape(x.shape)
    return dx


def _tables(part: int, spec: Attention, context: Context) -> tuple[Array, Array]:
    assert spec.rope
    rope = spec.rope.for_length(context.length) if context.length else spec.rope
    return (query_tables if part == Q else rope_tables)(context.positions, rope, spec.head_size)


def _v_norm(spec: Attention, v: Array) -> tuple[Array, float]:
    """The weight and the ε of the values' norm."""
    return np.ones(spec.head_size, v.dtype), spec.qk_norms[K].eps


def _visible(q: Array, k: Array, spec: Attention, context: Context) -> Array:
    """The mask of the keys that each query sees."""
    positions = context.positions
    if not spec.top_k:
        return causal_mask(positions, spec.window)
    selected = context.selections.get(spec)
    if selected is None:
        selected = select_blocks(block_scores(q, k, positions, spec.chunk), spec.top_k)
    return moba_mask(selected, positions, spec.chunk)
