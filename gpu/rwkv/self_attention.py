"""RWKV-X's attention layer."""

from gpu.layers import Linear, Norm, Scope
from gpu.ops.attention import attention_backward, attention_forward
from gpu.ops.moba import attention_pattern
from gpu.tensor import Tensor


class SelfAttention:
    def __init__(self, scope: Scope, chunk: int, top_k: int) -> None:
        self._scope, self._chunk, self._top_k = scope, chunk, top_k
        self._norm = Norm(scope, "ln1")
        self._project = Linear(scope, "att.receptance.weight", "att.key.weight", "att.value.weight")
        self.output = Linear(scope, "att.output.weight")

    def hidden(self, x: Tensor) -> Tensor:
        s = self._scope
        self._qkv = self._project.forward(self._norm.forward(x)[0])
        self._pattern = attention_pattern(s.p, self._qkv, s.positions, self._chunk, self._top_k)
        self._attended = attention_forward(s.p, self._qkv, self._pattern)
        return self._attended.y

    def backward(self, dx: Tensor) -> Tensor:
        dy = self.output.backward(dx)
        dqkv = attention_backward(self._scope.p, dy, self._qkv, self._pattern, self._attended)
        return self._norm.backward(self._project.backward(dqkv), dresidual=dx)
