"""The matmuls of the output head, which takes the tokens a slice at a time."""

from dataclasses import replace

from gradgate.gpu.linear.fp8 import Fp8Linear
from gradgate.gpu.ops.fp8 import Forms
from gradgate.gpu.ops.fp8_matmul import fp8_matmul
from gradgate.gpu.ops.matmul import matmul
from gradgate.gpu.tensor import Tensor
from gradgate.gpu.weights.scope import Scope


class HeadLinear:
    """All three on cuBLASLt."""

    dlogits_forms = Forms.VALUES  # in which `backward` reads them
    slice_factor = 1  # by which its slices should be larger than usual

    def __init__(self, scope: Scope) -> None:
        self._scope, self._name = scope, scope.config.head

    def forward(self, x: Tensor) -> Tensor:
        return matmul(self._scope.p, x, self._scope.matrix(self._name), transpose_b=True)

    def backward(self, dlogits: Tensor, x: Tensor, dx: Tensor, accumulate: bool) -> None:
        """Write `dx`, and the weight's gradient or, with `accumulate`, this slice's part of it."""
        s = replace(self._scope, accumulate=accumulate)
        matmul(s.p, dlogits, s.matrix(self._name), out=dx)
        s.weight_grad([self._name], dlogits, x)


class Fp8HeadLinear(HeadLinear):
    """The two gradients in FP8. The logits are not, since that would raise the loss."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self._fp8 = Fp8Linear(scope, [self._name])
        if not scope.frozen.token_selector:  # trained token rows read the values
            self.dlogits_forms = Forms.CODES
        if self._fp8.trains:  # each slice rewrites the whole gradient, which FP8 does not speed up
            self.slice_factor = 2

    def backward(self, dlogits: Tensor, x: Tensor, dx: Tensor, accumulate: bool) -> None:
        fp8_matmul(self._scope.p, *self._fp8.backward(dlogits), out=dx)
        self._fp8.weight_grad(x, accumulate)


def head_linear(scope: Scope) -> HeadLinear:
    return Fp8HeadLinear(scope) if scope.fp8 else HeadLinear(scope)
