"""Linears that read the same input, as one matmul, with their adapters."""

from collections.abc import Iterator

from gradgate.gpu.linear.lora import Adapter
from gradgate.gpu.linear.methods import METHODS, Method
from gradgate.gpu.ops.hopper_matmul import NO_ADAPTER, LoraTerm, SwigluResult
from gradgate.gpu.tensor import Tensor
from gradgate.gpu.weights.scope import Scope
from gradgate.oracle.spec.layers import Activation, Linear
from gradgate.oracle.spec.lora import adapter_names


def joined_names(*linears: Linear) -> Iterator[list[str]]:
    """The parameters that a projection needs contiguous, whether or not a model has them."""
    yield [linear.weight for linear in linears]
    yield [f"{linear.module}.bias" for linear in linears]
    yield from map(list, zip(*(adapter_names(x.module) for x in linears), strict=True))


class Projection:
    """Fused linears without biases. It saves no input, which a block can often recompute."""

    def __init__(self, scope: Scope, *linears: Linear) -> None:
        self._scope, self._linears = scope, linears
        self._adapter = Adapter.of(scope, linears)

    def forward(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        return self._method(forward=True).matmul(x, self._lora(x), add)

    def forward_swiglu(self, x: Tensor, activation: Activation) -> SwigluResult:
        """The forward of gate and up, with their SwiGLU."""
        return self._method(forward=True, swiglu=True).matmul_swiglu(x, self._lora(x), activation)

    def backward(
        self, dy: Tensor, x: Tensor | None, add: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Return dx (+ add). Without the forward's input x, `weight_grads` must follow."""
        method = Method(self._scope, self._linears, False, 0) if out else self._method(False)
        dx = method.matmul(dy, self._lora_backward(dy), add, out)
        if x:
            self.weight_grads(x)
        return dx

    def backward_swiglu(self, dy: Tensor, gate_up: Tensor, activation: Activation) -> None:
        """The backward of down and SwiGLU, which overwrites `gate_up` with its gradient."""
        lora = self._lora_backward(dy)
        method = self._method(forward=False, swiglu=True)
        self.weight_grads(method.matmul_swiglu_backward(dy, lora, gate_up, activation))

    def weight_grads(self, x: Tensor) -> None:
        """Write the gradients that need the forward's input."""
        self._scope.weight_grad([linear.weight for linear in self._linears], self._dy, x)
        if self._adapter:
            self._adapter.a_grad(x)

    def _method(self, forward: bool, swiglu: bool = False) -> Method:
        rank = self._adapter.rank if self._adapter else 0
        methods = (kind(self._scope, self._linears, forward, rank, swiglu) for kind in METHODS)
        return next(method for method in methods if method.suits())

    def _lora(self, x: Tensor) -> LoraTerm:
        return self._adapter.forward(x) if self._adapter else NO_ADAPTER

    def _lora_backward(self, dy: Tensor) -> LoraTerm:
        self._dy = dy
        return self._adapter.backward(dy) if self._adapter else NO_ADAPTER
