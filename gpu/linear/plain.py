"""Matrices that never have an adapter."""

from gradgate.gpu.ops import thin_matmul
from gradgate.gpu.ops.matmul import matmul
from gradgate.gpu.tensor import Tensor
from gradgate.gpu.weights.scope import Scope


class PlainLinear:
    """x Wᵀ, or x W for a matrix stored `inputs_first`. A stack of inputs takes as many matrices."""

    def __init__(self, scope: Scope, *names: str, inputs_first: bool = False) -> None:
        self._scope, self._names, self._inputs_first = scope, names, inputs_first

    def forward(self, x: Tensor) -> Tensor:
        self._x = x
        if self._scope.is_thin and not self._inputs_first and thin_matmul.suits(x.shape[-1]):
            return thin_matmul.thin_matmul(self._scope.p, x, self._weight())
        return matmul(self._scope.p, x, self._weight(), transpose_b=not self._inputs_first)

    def backward(self, dy: Tensor, out: Tensor | None = None) -> Tensor:
        """Return dx. The weight's gradient comes second, since nothing waits for it."""
        s = self._scope
        dx = matmul(s.p, dy, self._weight(), transpose_b=self._inputs_first, out=out)
        s.weight_grad(self._names, *((self._x, dy) if self._inputs_first else (dy, self._x)))
        return dx

    def _weight(self) -> Tensor:
        matrix = self._scope.matrix(*self._names)
        return matrix.reshape(*self._x.shape[:-2], -1, matrix.shape[-1])
