"""The parts of a model as recorded ops: a block for each kind of mixer, the norms, and the head."""

from gradgate.gpu.blocks.attention import AttentionBlock
from gradgate.gpu.blocks.base import Block
from gradgate.gpu.blocks.channel_mix import ChannelMixBlock
from gradgate.gpu.blocks.delta_net import DeltaNetBlock
from gradgate.gpu.blocks.mlp import MlpBlock
from gradgate.gpu.blocks.time_mix import TimeMixBlock
from gradgate.oracle.spec.layers import Attention, ChannelMix, DeltaNet, GatedMlp, TimeMix

BLOCKS: dict[type, type[Block]] = {
    Attention: AttentionBlock,
    DeltaNet: DeltaNetBlock,
    TimeMix: TimeMixBlock,
    GatedMlp: MlpBlock,
    ChannelMix: ChannelMixBlock,
}
