"""RWKV-7's channel-mix: a feed-forward network on the shifted input."""

from typing import NamedTuple

from gradgate.oracle.blocks.context import Context
from gradgate.oracle.blocks.modules import Modules
from gradgate.oracle.ops.activations import squared_relu_backward, squared_relu_forward
from gradgate.oracle.ops.token_shift import token_shift_backward, token_shift_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.layers import ChannelMix


class Saved(NamedTuple):
    x: Array
    shifted: Array
    hidden: Array


def forward(x: Array, spec: ChannelMix, m: Modules, context: Context) -> tuple[Array, Saved]:
    (before,) = context.recall(spec.mix, x[:1, :1])  # at position 0, none is read
    shifted = token_shift_forward(x, m.weights[spec.mix], context.positions, before)
    context.keep(spec.mix, x[:, -1:])
    hidden = squared_relu_forward(m.linear(spec.up, shifted))
    return m.linear(spec.down, hidden), Saved(x, shifted, hidden)


def backward(dy: Array, s: Saved, spec: ChannelMix, m: Modules, context: Context) -> Array:
    dhidden = m.linear_backward(spec.down, dy, s.hidden)
    dshifted = m.linear_backward(spec.up, squared_relu_backward(dhidden, s.hidden), s.shifted)
    dx, dmix = token_shift_backward(dshifted, s.x, m.weights[spec.mix], context.positions)
    m.add_grad(spec.mix, dmix)
    return dx
