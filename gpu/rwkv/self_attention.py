"""RWKV-X's attention layer."""

from gradgate.gpu.layers import Norm, Scope
from gradgate.gpu.ops.attention import attention_backward, attention_forward
from gradgate.gpu.ops.moba import attention_pattern
from gradgate.gpu.rwkv.projection import Projection
from gradgate.gpu.tensor import Tensor
from gradgate.oracle.spec.config import RwkvConfig


class SelfAttention:
    def __init__(self, scope: Scope, config: RwkvConfig) -> None:
        self._scope, self._chunk, self._top_k = scope, config.chunk, config.top_k
        self._norm = Norm(scope, "ln1")
        self._project = Projection(scope, config, "r", "k", "v")
        self.output = Projection(scope, config, "o")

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
