"""Linears that read the same input, as one matmul, with their adapters."""

from collections.abc import Iterator

from gradgate.gpu.linear.lora import adapter_of
from gradgate.gpu.linear.methods import METHODS, Method
from gradgate.gpu.ops.fp8 import Forms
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
    """Fused linears without biases. It saves no input, which a block can often recompute.

    An activation's result is written in the `forms` that the projection which reads it asks for.
    """

    def __init__(self, scope: Scope, *linears: Linear) -> None:
        self._scope, self._linears = scope, linears
        self._adapter = adapter_of(scope, linears)

    @property
    def input_forms(self) -> Forms:
        """The forms in which it reads x in the forward, and dy in the backward."""
        return self._method(forward=True).input_forms

    @property
    def weight_grad_forms(self) -> Forms:
        return self._method(forward=False).weight_grad_forms

    def forward(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        return self._method(forward=True).matmul(x, self._lora(x), add)

    def forward_swiglu(self, x: Tensor, activation: Activation, forms: Forms) -> SwigluResult:
        """The forward of gate and up, with their SwiGLU."""
        return self._method(True, forms).matmul_swiglu(x, self._lora(x), activation)

    def forward_squared_relu(self, x: Tensor, forms: Forms) -> Tensor:
        """Its result always has its values, since the backward reads them."""
        return self._method(True, forms | Forms.VALUES).matmul_squared_relu(x, self._lora(x))

    def backward(
        self, dy: Tensor, x: Tensor | None, add: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Return dx (+ add). Without the forward's input x, `weight_grads` must follow."""
        lora, add = self._begin_backward(dy, add=add)
        dx = self._backward.matmul(dy, lora, add, out)
        if x:
            self.weight_grads(x)
        return dx

    def backward_swiglu(
        self, dy: Tensor, gate_up: Tensor, activation: Activation, forms: Forms = Forms.VALUES
    ) -> None:
        """The backward of down and SwiGLU, which overwrites `gate_up` with its gradient."""
        lora, add = self._begin_backward(dy, forms)
        self.weight_grads(self._backward.matmul_swiglu_backward(dy, lora, add, gate_up, activation))

    def backward_squared_relu(self, dy: Tensor, hidden: Tensor, forms: Forms) -> Tensor:
        """The backward of down and of the squared ReLU, whose output was `hidden`."""
        lora, add = self._begin_backward(dy, forms)
        dx = self._backward.matmul_squared_relu_backward(dy, lora, add, hidden)
        self.weight_grads(hidden)
        return dx

    def weight_grads(self, x: Tensor) -> None:
        """Write the gradients that need the forward's input."""
        self._backward.weight_grad(self._dy, x)
        if self._adapter:
            self._adapter.a_grad(x)

    def _method(self, forward: bool, wanted: Forms | None = None) -> Method:
        rank = self._adapter.rank if self._adapter else 0
        methods = (kind(self._scope, self._linears, forward, rank, wanted) for kind in METHODS)
        return next(method for method in methods if method.suits())

    def _lora(self, x: Tensor) -> LoraTerm:
        return self._method(True).lora_term(self._adapter, x) if self._adapter else NO_ADAPTER

    def _begin_backward(
        self, dy: Tensor, wanted: Forms | None = None, add: Tensor | None = None
    ) -> tuple[LoraTerm, Tensor | None]:
        self._dy, self._backward = dy, self._method(False, wanted)
        return self._adapter.backward(dy, add) if self._adapter else (NO_ADAPTER, add)
