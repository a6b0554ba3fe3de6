"""RWKV-7's channel-mix."""

from gradgate.gpu.blocks.base import Block, Kept, Shared
from gradgate.gpu.blocks.norms import LayerNormBlock
from gradgate.gpu.linear.projection import Projection
from gradgate.gpu.tensor import DType, Tensor
from gradgate.gpu.weights.scope import Scope
from gradgate.oracle.spec.layers import ChannelMix, LayerNorm, Norm


class ChannelMixBlock(Block):
    keeps_input = True

    def __init__(self, scope: Scope, norm: Norm | None, spec: ChannelMix, shared: Shared) -> None:
        self._norm = LayerNormBlock(scope, norm, [spec.mix])
        self._up, self.output = Projection(scope, spec.up), Projection(scope, spec.down)

    @staticmethod
    def states(norm: LayerNorm, spec: ChannelMix, real: DType) -> Kept:
        return LayerNormBlock.states(norm)

    def hidden(self, x: Tensor) -> Tensor:
        self._hidden = self._up.forward_squared_relu(self._norm.forward(x), self.output.input_forms)
        return self._hidden

    def backward(self, dy: Tensor, dresidual: Tensor) -> Tensor:
        dhidden = self.output.backward_squared_relu(dy, self._hidden, self._up.input_forms)
        return self._norm.backward_from(self._up, dhidden, dresidual)
