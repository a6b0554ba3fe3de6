"""One layer: attention, then the MLP. Each reads the residual stream normed, and adds to it."""

from typing import NamedTuple

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.transformer.mlp import MlpSaved, mlp_backward, mlp_forward
from gradgate.oracle.transformer.modules import Modules
from gradgate.oracle.transformer.self_attention import (
    AttentionSaved,
    Past,
    Places,
    self_attention_backward,
    self_attention_forward,
)


class LayerSaved(NamedTuple):
    x: Array
    attention: AttentionSaved
    middle: Array
    mlp: MlpSaved


def layer_forward(
    x: Array, places: Places, m: Modules, past: Past | None = None
) -> tuple[Array, LayerSaved]:
    """x (B,T,C) -> (B,T,C)."""
    change, attention = self_attention_forward(m.norm("input_layernorm", x), places, m, past)
    middle = x + change
    change, mlp = mlp_forward(m.norm("post_attention_layernorm", middle), m)
    return middle + change, LayerSaved(x, attention, middle, mlp)


def layer_backward(dy: Array, s: LayerSaved, m: Modules) -> Array:
    """-> dx."""
    dnormed = mlp_backward(dy, s.mlp, m)
    dmiddle = dy + m.norm_backward("post_attention_layernorm", dnormed, s.middle)
    dnormed = self_attention_backward(dmiddle, s.attention, m)
    return dmiddle + m.norm_backward("input_layernorm", dnormed, s.x)
