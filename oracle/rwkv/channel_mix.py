"""RWKV-7's channel-mix: a feed-forward layer on the shifted input."""

from typing import NamedTuple

from gradgate.oracle.ops.activations import squared_relu_backward, squared_relu_forward
from gradgate.oracle.ops.linear import linear_backward, linear_forward
from gradgate.oracle.ops.token_shift import token_shift_backward, token_shift_forward
from gradgate.oracle.spec.arrays import Array, Grads, Weights


class ChannelMixSaved(NamedTuple):
    x: Array
    positions: Array
    shifted: Array
    hidden: Array


def channel_mix_forward(x: Array, positions: Array, p: Weights) -> tuple[Array, ChannelMixSaved]:
    """x (B,T,C) -> (B,T,C)."""
    shifted = token_shift_forward(x, p["x_k"], positions)
    hidden = squared_relu_forward(linear_forward(shifted, p["key.weight"]))
    y = linear_forward(hidden, p["value.weight"])
    return y, ChannelMixSaved(x, positions, shifted, hidden)


def channel_mix_backward(dy: Array, s: ChannelMixSaved, p: Weights) -> tuple[Array, Grads]:
    """-> dx, grads."""
    dhidden, dvalue = linear_backward(dy, s.hidden, p["value.weight"])
    dkeyed = squared_relu_backward(dhidden, s.hidden)
    dshifted, dkey = linear_backward(dkeyed, s.shifted, p["key.weight"])
    dx, dx_k = token_shift_backward(dshifted, s.x, p["x_k"], s.positions)
    return dx, {"x_k": dx_k, "key.weight": dkey, "value.weight": dvalue}
