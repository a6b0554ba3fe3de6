"""Gated DeltaNet: a short convolution, the gated delta rule, and a gated norm."""

from typing import NamedTuple

import numpy as np

from gradgate.oracle.blocks.context import Context
from gradgate.oracle.blocks.modules import Modules
from gradgate.oracle.ops.attention import share_heads_backward, share_heads_forward
from gradgate.oracle.ops.delta_gates import delta_gates_backward, delta_gates_forward
from gradgate.oracle.ops.delta_rule import delta_rule_backward, delta_rule_final, delta_rule_forward
from gradgate.oracle.ops.l2_norm import l2_norm_backward, l2_norm_forward
from gradgate.oracle.ops.shapes import merge_heads, split_heads
from gradgate.oracle.ops.short_conv import short_conv_backward, short_conv_forward
from gradgate.oracle.ops.swiglu import activate, swiglu_backward, swiglu_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.layers import DeltaNet


class Saved(NamedTuple):
    """The rule's states are far larger than all this, so the backward computes them again."""

    x: Array
    raw: Array
    convolved: Array
    z: Array
    gate_inputs: tuple[Array, Array, Array, Array]
    rule_inputs: tuple[Array, Array, Array, Array, Array]
    y: Array
    out: Array


def forward(x: Array, spec: DeltaNet, m: Modules, context: Context) -> tuple[Array, Saved]:
    raw, z, b, a = (m.linear(linear, x) for linear in spec.linears[:-1])
    state, seen, positions = _zero_state(x, spec), raw, context.positions
    if context.caches:
        nothing = np.zeros((1, spec.taps, raw.shape[-1]), x.dtype)
        past, state = context.recall(spec.prefix, nothing, state[:1])
        seen = np.hstack([past, raw])
        positions = np.arange(seen.shape[1])[None]
    convolved = short_conv_forward(seen, m.weights[spec.conv], positions)[:, -x.shape[1] :]

    q, k, v = _split(activate(convolved, "silu")[0], spec)
    q, k = (
        share_heads_forward(l2_norm_forward(own), spec.heads // spec.key_heads) for own in (q, k)
    )
    gate_inputs = b, a, m.weights[spec.decay[0]], m.weights[spec.decay[1]]
    rule_inputs = q, k, v, *delta_gates_forward(*gate_inputs)
    y, state = delta_rule_final(*rule_inputs, state, context.positions)
    context.keep(spec.prefix, seen[:, -spec.taps :], state)

    z = split_heads(z, spec.value_size)
    out = merge_heads(swiglu_forward(z, m.norm(spec.norm, y)))
    return m.linear(spec.o, out), Saved(x, raw, convolved, z, gate_inputs, rule_inputs, y, out)


def backward(dy: Array, s: Saved, spec: DeltaNet, m: Modules, context: Context) -> Array:
    positions, zero = context.positions, _zero_state(s.x, spec)
    dout = split_heads(m.linear_backward(spec.o, dy, s.out), spec.value_size)
    dz, dnormed = swiglu_backward(dout, s.z, m.norm(spec.norm, s.y))

    _, states = delta_rule_forward(*s.rule_inputs, zero, positions)
    dread = m.norm_backward(spec.norm, dnormed, s.y)
    dq, dk, dv, dbeta, dg, _ = delta_rule_backward(dread, zero, states, *s.rule_inputs, positions)
    db, da, *ddecay = delta_gates_backward(dbeta, dg, *s.gate_inputs)
    for name, grad in zip(spec.decay, ddecay, strict=True):
        m.add_grad(name, grad)

    activated, slope = activate(s.convolved, "silu")
    (q, k, _), group = _split(activated, spec), spec.heads // spec.key_heads
    dq, dk = (l2_norm_backward(share_heads_backward(d, group), z) for d, z in ((dq, q), (dk, k)))
    dconvolved = slope * np.concatenate([merge_heads(d) for d in (dq, dk, dv)], axis=-1)
    draw, dweight = short_conv_backward(dconvolved, s.raw, m.weights[spec.conv], positions)
    m.add_grad(spec.conv, dweight)
    dprojected = np.concatenate([draw, merge_heads(dz), db, da], axis=-1)
    return m.linears_backward(spec.linears[:-1], dprojected, s.x)


def _split(qkv: Array, spec: DeltaNet) -> list[Array]:
    """(B,T,C) -> the heads of q, k and v."""
    keys = spec.key_heads * spec.key_size
    q, k, v = np.split(qkv, [keys, 2 * keys], axis=-1)
    return [*map(split_heads, (q, k, v), (spec.key_size, spec.key_size, spec.value_size))]


def _zero_state(x: Array, spec: DeltaNet) -> Array:
    return np.zeros((len(x), spec.heads, spec.value_size, spec.key_size), x.dtype)
