"""The ways to multiply by a layer's matrix. A projection takes the first of METHODS that suits."""

from collections.abc import Sequence
from dataclasses import dataclass

from gradgate.gpu.ops import hopper_matmul, nf4_matmul
from gradgate.gpu.ops.hopper_matmul import LoraTerm, SwigluResult
from gradgate.gpu.ops.matmul import matmul
from gradgate.gpu.ops.swiglu import swiglu_backward, swiglu_forward
from gradgate.gpu.tensor import Tensor
from gradgate.gpu.weights.scope import Scope
from gradgate.oracle.spec.layers import Activation, Linear


@dataclass(frozen=True)
class Method:
    """The default method: cuBLASLt, which takes any sizes. A 4-bit matrix is decoded first.

    The `linears` are stacked into one matrix W. A method multiplies by Wᵀ if it is `forward`, and
    by W otherwise. `lora` is what an adapter of this `rank` adds to the result.
    """

    scope: Scope
    linears: Sequence[Linear]
    forward: bool
    rank: int
    swiglu: bool = False  # whether it is asked for SwiGLU too

    def suits(self) -> bool:
        return True

    def matmul(
        self, a: Tensor, lora: LoraTerm, add: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Multiply `a` by the matrix, and add `lora` and `add`. Subclasses ignore `out`."""
        add = self._with_lora(lora, add)
        return matmul(self.scope.p, a, self._matrix(), transpose_b=self.forward, add=add, out=out)

    def matmul_swiglu(self, x: Tensor, lora: LoraTerm, activation: Activation) -> SwigluResult:
        """Project x -> gate and up side by side, and their SwiGLU."""
        gate_up = self.matmul(x, lora)
        return SwigluResult(gate_up, swiglu_forward(self.scope.p, gate_up, activation))

    def matmul_swiglu_backward(
        self, dy: Tensor, lora: LoraTerm, gate_up: Tensor, activation: Activation
    ) -> Tensor:
        """Overwrite `gate_up` with its gradient, and return its SwiGLU, recomputed."""
        dhidden = self.matmul(dy, lora)
        hidden = self.scope.p.empty(*dhidden.shape)
        swiglu_backward(self.scope.p, dhidden, gate_up, hidden, activation)
        return hidden

    @property
    def _names(self) -> list[str]:
        return [linear.weight for linear in self.linears]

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
        s, add = self.scope, self._with_lora(lora, add)
        return nf4_matmul.nf4_matmul(s.p, a, s.frozen.packed(s.p, self._names), self.forward, add)


class HopperMethod(Method):
    """For many tokens in bfloat16: Hopper's kernel, with the adapter and SwiGLU fused in."""

    def suits(self) -> bool:
        if not (self.rank or self.swiglu):  # then cuBLASLt is as fast
            return False
        outputs, inputs = sum(x.outputs for x in self.linears), self.linears[0].inputs
        n, k = (outputs, inputs) if self.forward else (inputs, outputs)
        return hopper_matmul.suits(self.scope.p, self.scope.positions.size, n, k, self.rank)

    def matmul(
        self, a: Tensor, lora: LoraTerm, add: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        p, matrix = self.scope.p, self._matrix()
        return hopper_matmul.adapted_matmul(p, a, matrix, self.forward, lora, add)

    def matmul_swiglu(self, x: Tensor, lora: LoraTerm, activation: Activation) -> SwigluResult:
        if sum(x.outputs for x in self.linears) // 2 % hopper_matmul.RUN:
            return super().matmul_swiglu(x, lora, activation)
        return hopper_matmul.matmul_swiglu_forward(
            self.scope.p, x, self._matrix(), lora, activation
        )

    def matmul_swiglu_backward(
        self, dy: Tensor, lora: LoraTerm, gate_up: Tensor, activation: Activation
    ) -> Tensor:
        return hopper_matmul.matmul_swiglu_backward(
            self.scope.p, dy, self._matrix(), lora, gate_up, activation
        )


METHODS = (Nf4Method, HopperMethod, Method)
