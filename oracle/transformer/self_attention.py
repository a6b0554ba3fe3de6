"""Causal attention with rotary positions, in which query heads share G key/value heads."""

from typing import NamedTuple

import numpy as np

from gradgate.oracle.ops.attention import (
    attention_backward,
    attention_forward,
    share_heads_backward,
    share_heads_forward,
)
from gradgate.oracle.ops.rope import rope_backward, rope_forward
from gradgate.oracle.ops.shapes import merge_heads, split_heads
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.transformer.modules import Modules

# Earlier tokens' keys, already turned, and their values: each (B,T,G,N).
Past = tuple[Array, Array]


class Places(NamedTuple):
    """Where the tokens stand, which is the same in every layer."""

    cos: Array
    sin: Array
    visible: Array


class AttentionSaved(NamedTuple):
    x: Array
    places: Places
    raw_q: Array
    raw_k: Array
    q: Array
    k: Array
    v: Array
    probabilities: Array
    out: Array


def self_attention_forward(
    x: Array, places: Places, m: Modules, past: Past | None = None
) -> tuple[Array, AttentionSaved]:
    """x (B,T,C) -> (B,T,C). A `past` is for generating: there is no backward through it."""
    q, k, v = (split_heads(m.project(name, x), m.config.head_size) for name in "qkv")
    raw_q, raw_k = q, k
    if m.config.qk_norm:
        q, k = m.norm("self_attn.q_norm", q), m.norm("self_attn.k_norm", k)
    q, k = (rope_forward(z, places.cos, places.sin) for z in (q, k))
    if past is not None:
        k, v = (np.concatenate(both, axis=1) for both in zip(past, (k, v), strict=True))
    shared_k, shared_v = (share_heads_forward(z, m.config.group) for z in (k, v))
    heads, probabilities = attention_forward(q, shared_k, shared_v, places.visible)
    out = merge_heads(heads)
    return m.project("o", out), AttentionSaved(x, places, raw_q, raw_k, q, k, v, probabilities, out)


def self_attention_backward(dy: Array, s: AttentionSaved, m: Modules) -> Array:
    """-> dx."""
    dheads = split_heads(m.project_backward("o", dy, s.out), m.config.head_size)
    shared_k, shared_v = (share_heads_forward(z, m.config.group) for z in (s.k, s.v))
    dq, dk, dv = attention_backward(dheads, s.probabilities, s.q, shared_k, shared_v)
    dk, dv = (share_heads_backward(dz, m.config.group) for dz in (dk, dv))
    dq, dk = (rope_backward(dz, s.places.cos, s.places.sin) for dz in (dq, dk))
    if m.config.qk_norm:
        dq = m.norm_backward("self_attn.q_norm", dq, s.raw_q)
        dk = m.norm_backward("self_attn.k_norm", dk, s.raw_k)
    return (
        m.project_backward("q", merge_heads(dq), s.x)
        + m.project_backward("k", merge_heads(dk), s.x)
        + m.project_backward("v", merge_heads(dv), s.x)
    )
