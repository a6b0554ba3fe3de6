"""RWKV-7's channel-mix."""

from gradgate.gpu.layers import Norm, Scope
from gradgate.gpu.ops.activation import activation_backward, activation_forward
from gradgate.gpu.rwkv.projection import Projection
from gradgate.gpu.tensor import Tensor
from gradgate.oracle.spec.config import RwkvConfig


class ChannelMix:
    def __init__(self, scope: Scope, config: RwkvConfig) -> None:
        self._p = scope.p
        self._norm = Norm(scope, "ln2", ["ffn.x_k"])
        self._key = Projection(scope, config, "up")
        self.output = Projection(scope, config, "down")

    def hidden(self, x: Tensor) -> Tensor:
        self._hidden = self._key.forward(self._norm.forward(x)[0])
        activation_forward(self._p, self._hidden, "squared_relu")
        return self._hidden

    def backward(self, dx: Tensor) -> Tensor:
        dhidden = self.output.backward(dx)
        activation_backward(self._p, dhidden, self._hidden, "squared_relu")
        return self._norm.backward(self._key.backward(dhidden), dresidual=dx)
