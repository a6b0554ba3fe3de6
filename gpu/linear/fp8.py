"""The factors of a matrix's three matmuls in FP8: x Wᵀ, dy W and dyᵀ x."""

from collections.abc import Sequence
from functools import cached_property

from gradgate.gpu.ops.fp8 import Fp8Matrix, fp8_quantize, fp8_transpose
from gradgate.gpu.ops.fp8_matmul import fp8_matmul
from gradgate.gpu.ops.hopper_matmul import Factors
from gradgate.gpu.tensor import Tensor
from gradgate.gpu.weights.scope import Scope


class Fp8Linear:
    """Quantises for the matrices `names`, stacked. FP8's factors must both run along the sum.

    What the op that made a factor has written in FP8 is taken as it is.
    """

    def __init__(self, scope: Scope, names: Sequence[str]) -> None:
        self._scope, self._names, self.trains = scope, names, names[0] in scope.store.table
        self._held = scope.frozen.fp8.matrix(names)

    def forward(self, x: Tensor) -> Factors:
        s = self._scope
        weight = self._held or fp8_quantize(s.p, s.matrix(*self._names), "tiles").matrix
        return Factors.of(self._written(x) or fp8_quantize(s.p, x, "blocks").matrix, weight)

    def backward(self, dy: Tensor) -> Factors:
        self._dy, self._dy_transpose = dy, None
        if not (matrix := self._written(dy)):
            both = fp8_quantize(self._scope.p, dy, "blocks", transposed=self.trains)
            matrix, self._dy_transpose = both.matrix, both.transpose if self.trains else None
        return Factors.of(matrix, self._weight_transpose)

    def weight_grad(self, x: Tensor, accumulate: bool) -> None:
        """Write the gradient for the last `backward`, unless the matrices are frozen."""
        if grad := self._scope.grad(*self._names):
            factors = Factors.of(
                self._dy_transpose or self._transpose(self._dy), self._transpose(x)
            )
            fp8_matmul(self._scope.p, *factors, add=grad if accumulate else None, out=grad)

    def _written(self, x: Tensor) -> Fp8Matrix | None:
        written = self._scope.p.codes.get(x)
        return Fp8Matrix(*written) if written else None

    def _transpose(self, x: Tensor) -> Fp8Matrix:
        if written := self._written(x):
            return fp8_transpose(self._scope.p, written, x.shape[1]).transpose
        return fp8_quantize(self._scope.p, x, None, transposed=True).transpose

    @cached_property
    def _weight_transpose(self) -> Fp8Matrix:
        s = self._scope
        if self._held:
            return fp8_transpose(s.p, self._held, s.frozen.fp8.width(self._names[0])).transpose
        return self._transpose(s.matrix(*self._names))
