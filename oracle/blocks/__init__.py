"""The mixers, one a file, put together from the ops.

Each has `forward(x, spec, m, context) -> y, saved`, where x (B,T,C) is already normed, and
`backward(dy, saved, spec, m, context) -> dx`. `m` holds the weights and collects their gradients.
"""

from types import ModuleType

from gradgate.oracle.blocks import attention, channel_mix, delta_net, mlp, time_mix
from gradgate.oracle.spec.layers import Attention, ChannelMix, DeltaNet, GatedMlp, TimeMix

BLOCKS: dict[type, ModuleType] = {
    Attention: attention,
    DeltaNet: delta_net,
    TimeMix: time_mix,
    GatedMlp: mlp,
    ChannelMix: channel_mix,
}
