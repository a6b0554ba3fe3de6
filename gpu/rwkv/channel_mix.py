"""RWKV-7's channel-mix."""

from gpu.layers import Linear, Norm, Scope
from gpu.ops.activation import activation_backward, activation_forward
from gpu.tensor import Tensor


class ChannelMix:
    def __init__(self, scope: Scope) -> None:
        self._p = scope.p
        self._norm = Norm(scope, "ln2", ["ffn.x_k"])
        self._key = Linear(scope, "ffn.key.weight")
        self.output = Linear(scope, "ffn.value.weight")

    def hidden(self, x: Tensor) -> Tensor:
        self._hidden = self._key.forward(self._norm.forward(x)[0])
        activation_forward(self._p, self._hidden, "squared_relu")
        return self._hidden

    def backward(self, dx: Tensor) -> Tensor:
        dhidden = self.output.backward(dx)
        activation_backward(self._p, dhidden, self._hidden, "squared_relu")
        return self._norm.backward(self._key.backward(dhidden), dresidual=dx)
