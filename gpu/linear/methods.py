"""The ways to multiply by a layer's matrix. A projection takes the first of METHODS that suits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from gradgate.gpu.linear.fp8 import Fp8Linear
from gradgate.gpu.linear.lora import Adapter
from gradgate.gpu.ops import hopper_matmul, nf4_matmul, thin_matmul
from gradgate.gpu.ops.activation import activation_backward, activation_forward
from gradgate.gpu.ops.fp8 import Forms
from gradgate.gpu.ops.fp8_matmul import fp8_matmul
from gradgate.gpu.ops.hopper_matmul import Factors, LoraTerm, SwigluResult
from gradgate.gpu.ops.matmul import matmul
from gradgate.gpu.ops.swiglu import swiglu_backward, swiglu_forward
from gradgate.gpu.tensor import Tensor
from gradgate.gpu.weights.fp8 import takes_fp8
from gradgate.gpu.weights.scope import Scope
from gradgate.oracle.spec.fp8 import BLOCK
from gradgate.oracle.spec.layers import Activation, Linear


@dataclass
class Method:
    """The default method: cuBLASLt, which takes any sizes. A quantised matrix is decoded first.

    The `linears` are stacked into one matrix W. A method multiplies by Wᵀ if it is `forward`, and
    by W otherwise. `lora` is what an adapter of this `rank` adds to the result. An activation's
    result is `wanted` in some forms, which a method may answer with just the values.
    """

    scope: Scope
    linears: Sequence[Linear]
    forward: bool
    rank: int
    wanted: Forms | None = None  # None if it is asked for no activation

    def suits(self) -> bool:
        return True

    @property
    def input_forms(self) -> Forms:
        """The forms in which its matmul and its adapter's read the activations."""
        return Forms.VALUES

    @property
    def weight_grad_forms(self) -> Forms:
        """The forms in which its own and its adapter's gradients read the forward's input."""
        return Forms.VALUES

    def lora_term(self, adapter: Adapter, x: Tensor) -> LoraTerm:
        """The forward's `lora`."""
        return adapter.forward(x)

    def matmul(
        self, a: Tensor, lora: LoraTerm, add: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Multiply `a` by the matrix, and add `lora` and `add`."""
        add = self._with_lora(lora, add)
        return matmul(self.scope.p, a, self._matrix(), transpose_b=self.forward, add=add, out=out)

    def matmul_swiglu(self, x: Tensor, lora: LoraTerm, activation: Activation) -> SwigluResult:
        """Project x -> gate and up side by side, and their SwiGLU."""
        gate_up = self.matmul(x, lora)
        return SwigluResult(gate_up, swiglu_forward(self.scope.p, gate_up, activation, self._forms))

    def matmul_swiglu_backward(
        self,
        dy: Tensor,
        lora: LoraTerm,
        add: Tensor | None,
        gate_up: Tensor,
        activation: Activation,
    ) -> Tensor:
        """Overwrite `gate_up` with its gradient, and return its SwiGLU, recomputed."""
        dhidden = self.matmul(dy, lora, add)
        hidden = self.scope.p.empty(*dhidden.shape)
        swiglu_backward(
            self.scope.p, dhidden, gate_up, hidden, activation, self._forms, self.weight_grad_forms
        )
        return hidden

    def matmul_squared_relu(self, x: Tensor, lora: LoraTerm) -> Tensor:
        activation_forward(self.scope.p, hidden := self.matmul(x, lora), "squared_relu")
        return hidden

    def matmul_squared_relu_backward(
        self, dy: Tensor, lora: LoraTerm, add: Tensor | None, hidden: Tensor
    ) -> Tensor:
        """The gradient of what the squared ReLU made `hidden` of."""
        dhidden = self.matmul(dy, lora, add)
        activation_backward(self.scope.p, dhidden, hidden, "squared_relu")
        return dhidden

    def weight_grad(self, dy: Tensor, x: Tensor) -> None:
        """Write the matrix's gradient, after a backward matmul of this dy."""
        self.scope.weight_grad(self._names, dy, x)

    @property
    def _forms(self) -> Forms:
        return Forms.VALUES

    @property
    def _names(self) -> list[str]:
        return [linear.weight for linear in self.linears]

    @property
    def _outputs(self) -> int:
        return sum(linear.outputs for linear in self.linears)

    def _matrix(self) -> Tensor:
        return self.scope.matrix(*self._names)

    def _with_lora(self, lora: LoraTerm, add: Tensor | None) -> Tensor | None:
        a, b = lora
        return matmul(self.scope.p, a, b, transpose_b=self.forward, add=add) if a and b else add


class Nf4Method(Method):
    """For few tokens: a kernel that reads the matrix as 4 bits, and decodes them in registers."""

    def suits(self) -> bool:
        rows, frozen = self.scope.positions.size, self.scope.frozen
        return all(
            frozen.is_quantized(x.weight) and nf4_matmul.suits(rows, x.outputs, x.inputs)
            for x in self.linears
        )

    def matmul(
        self, a: Tensor, lora: LoraTerm, add: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        if out:  # the kernel makes its own
            return super().matmul(a, lora, add, out)
        s, add = self.scope, self._with_lora(lora, add)
        return nf4_matmul.nf4_matmul(s.p, a, s.frozen.packed(s.p, self._names), self.forward, add)


class ThinMethod(Method):
    """For a decoder's few rows: one pass over the matrix, with the adapter and the activation."""

    def suits(self) -> bool:
        """All its linears must have an adapter, or none."""
        rank = self.scope.config.lora.rank if self.scope.config.lora and self.rank else 0
        fits = thin_matmul.suits(self.linears[0].inputs, rank)
        return self.scope.is_thin and fits and self.rank == rank * len(self.linears)

    def lora_term(self, adapter: Adapter, x: Tensor) -> LoraTerm:
        return adapter.forward_thin(x)

    def matmul(
        self, a: Tensor, lora: LoraTerm, add: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        return self._fused(a, lora, add)

    def matmul_swiglu(self, x: Tensor, lora: LoraTerm, activation: Activation) -> SwigluResult:
        unwritten = self.scope.p.empty(x.shape[0], self._outputs)  # no backward will read it
        return SwigluResult(unwritten, self._fused(x, lora, activation=activation))

    def matmul_squared_relu(self, x: Tensor, lora: LoraTerm) -> Tensor:
        return self._fused(x, lora, activation="squared_relu")

    def _fused(
        self, x: Tensor, lora: LoraTerm, add: Tensor | None = None, activation: str | None = None
    ) -> Tensor:
        adapter, settings = thin_matmul.NO_ADAPTER, self.scope.config.lora
        if settings and self.rank:
            tops = accumulate(linear.outputs for linear in self.linears[:-1])
            adapter = thin_matmul.ThinAdapter(*lora, settings.scale, *tops)
        return thin_matmul.thin_matmul(self.scope.p, x, self._matrix(), adapter, add, activation)


class HopperMethod(Method):
    """For many tokens in bfloat16: Hopper's kernel, fused with the adapter and the activation."""

    _gate_step = hopper_matmul.RUN  # of the widths at which SwiGLU's forward can be fused

    def suits(self) -> bool:
        if not (self.rank or self.wanted):  # then a plain matmul is as fast
            return False
        inputs = self.linears[0].inputs
        n, k = (self._outputs, inputs) if self.forward else (inputs, self._outputs)
        return hopper_matmul.suits(self.scope.p, self.scope.positions.size, n, k, self.rank)

    def matmul(
        self, a: Tensor, lora: LoraTerm, add: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        a, b, scales = self._factors(a)
        return hopper_matmul.adapted_matmul(
            self.scope.p, a, b, self.forward, lora, add, scales, out
        )

    def matmul_swiglu(self, x: Tensor, lora: LoraTerm, activation: Activation) -> SwigluResult:
        if self._outputs // 2 % self._gate_step:
            return super().matmul_swiglu(x, lora, activation)
        a, b, scales = self._factors(x)
        return hopper_matmul.matmul_swiglu_forward(
            self.scope.p, a, b, lora, activation, scales, self._forms
        )

    def matmul_swiglu_backward(
        self,
        dy: Tensor,
        lora: LoraTerm,
        add: Tensor | None,
        gate_up: Tensor,
        activation: Activation,
    ) -> Tensor:
        if add:  # which these two epilogues do not take
            return super().matmul_swiglu_backward(dy, lora, add, gate_up, activation)
        p, matrix = self.scope.p, self._matrix()
        return hopper_matmul.matmul_swiglu_backward(p, dy, matrix, lora, gate_up, activation)

    def matmul_squared_relu(self, x: Tensor, lora: LoraTerm) -> Tensor:
        a, b, scales = self._factors(x)
        return hopper_matmul.matmul_squared_relu_forward(
            self.scope.p, a, b, lora, scales, self._forms
        )

    def matmul_squared_relu_backward(
        self, dy: Tensor, lora: LoraTerm, add: Tensor | None, hidden: Tensor
    ) -> Tensor:
        if add:
            return super().matmul_squared_relu_backward(dy, lora, add, hidden)
        a, b, scales = self._factors(dy)
        return hopper_matmul.matmul_squared_relu_backward(
            self.scope.p, a, b, lora, hidden, scales, self._forms
        )

    def _factors(self, a: Tensor) -> Factors:
        return Factors(a, self._matrix())


class Fp8Method(Method):
    """For training in fp8: plain matmuls on quantised factors. The adapter stays in bfloat16."""

    def suits(self) -> bool:
        return self.scope.fp8 and takes_fp8(self.linears)

    @property
    def input_forms(self) -> Forms:
        return Forms.BOTH if self.rank else Forms.CODES

    @property
    def weight_grad_forms(self) -> Forms:
        return Forms.CODES if self._linear.trains else Forms.VALUES

    def matmul(
        self, a: Tensor, lora: LoraTerm, add: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        return fp8_matmul(self.scope.p, *self._factors(a), self._with_lora(lora, add), out)

    def weight_grad(self, dy: Tensor, x: Tensor) -> None:
        self._linear.weight_grad(x, self.scope.accumulate)  # it has kept the quantised dy

    def _factors(self, a: Tensor) -> Factors:
        return self._linear.forward(a) if self.forward else self._linear.backward(a)

    @property
    def _forms(self) -> Forms:
        return self.wanted or Forms.VALUES

    @cached_property
    def _linear(self) -> Fp8Linear:
        return Fp8Linear(self.scope, self._names)


class HopperFp8Method(Fp8Method, HopperMethod):
    """Hopper's fused kernel, on the factors and in the forms of `Fp8Method`."""

    _gate_step = BLOCK
    matmul = HopperMethod.matmul
    matmul_swiglu_backward = Method.matmul_swiglu_backward  # as an epilogue it outlasts the matmul

    def suits(self) -> bool:
        return Fp8Method.suits(self) and HopperMethod.suits(self)


METHODS = (Nf4Method, ThinMethod, HopperFp8Method, Fp8Method, HopperMethod, Method)
