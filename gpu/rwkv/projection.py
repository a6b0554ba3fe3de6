"""A block's large matrices, with their adapters if they have any."""

from gradgate.gpu.adapter import Adapter
from gradgate.gpu.layers import Linear, Scope
from gradgate.gpu.ops.matmul import matmul
from gradgate.gpu.tensor import Tensor
from gradgate.oracle.spec.config import RwkvConfig


class Projection(Linear):
    """Only one without an adapter takes a stack of inputs."""

    def __init__(self, scope: Scope, config: RwkvConfig, *projections: str) -> None:
        super().__init__(scope, *(f"{config.projections[name]}.weight" for name in projections))
        self._adapter = Adapter.of(scope, config, *projections)

    def forward(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        if self._adapter:
            narrow, wide = self._adapter.forward(x)
            assert narrow and wide
            add = matmul(self._scope.p, narrow, wide, transpose_b=True, add=add)
        return super().forward(x, add)

    def backward(self, dy: Tensor, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        if self._adapter:
            narrow, wide = self._adapter.backward(dy)
            assert narrow and wide
            add = matmul(self._scope.p, narrow, wide, add=add)
            self._adapter.learn(self._x)
        return super().backward(dy, add, out)
