"""The matmuls of the output head, which takes the tokens a slice at a time."""

from dataclasses import replace

from gradgate.gpu.linear.fp8 import Fp8Linear
from gradgate.gpu.linear.plain import PlainLinear
from gradgate.gpu.ops.fp8 import Forms
from gradgate.gpu.ops.fp8_matmul import fp8_matmul
from gradgate.gpu.tensor import Tensor
from gradgate.gpu.weights.scope import Scope


class HeadLinear(PlainLinear):
    """The logits and both gradients on cuBLASLt."""

    dlogits_forms = Forms.VALUES  # in which `backward_slice` reads them
    slice_factor = 1  # by which its slices should be larger than usual

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope, scope.config.head)

    def backward_slice(self, dlogits: Tensor, dx: Tensor, accumulate: bool) -> None:
        """Write the last forward's `dx`, and write the weight's gradient or add to it."""
        self._scope = replace(self._scope, accumulate=accumulate)
        self.backward(dlogits, out=dx)


class Fp8HeadLinear(HeadLinear):
    """The two gradients in FP8. The logits are not, since that would raise the loss."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self._fp8 = Fp8Linear(scope, self._names)
        if not scope.frozen.token_selector:  # trained token rows read the values
            self.dlogits_forms = Forms.CODES
        if self._fp8.trains:  # each slice rewrites the whole gradient, which FP8 does not speed up
            self.slice_factor = 2

    def backward_slice(self, dlogits: Tensor, dx: Tensor, accumulate: bool) -> None:
        fp8_matmul(self._scope.p, *self._fp8.backward(dlogits), out=dx)
        self._fp8.weight_grad(self._x, accumulate)


def head_linear(scope: Scope) -> HeadLinear:
    return Fp8HeadLinear(scope) if scope.fp8 else HeadLinear(scope)
