"""A layer's matrices that read the same input, as one product, by whichever kernel suits it."""

from gradgate.gpu.adapter import Adapter, joined_names
from gradgate.gpu.layers import Scope
from gradgate.gpu.ops import hopper_matmul
from gradgate.gpu.ops.hopper_matmul import (
    NO_ADAPTER,
    Factors,
    Widened,
    adapted_matmul,
    matmul_swiglu_backward,
    matmul_swiglu_forward,
)
from gradgate.gpu.ops.matmul import matmul
from gradgate.gpu.ops.nf4_matmul import nf4_matmul
from gradgate.gpu.ops.swiglu import swiglu_backward, swiglu_forward
from gradgate.gpu.tensor import Tensor
from gradgate.gpu.weights.layout import Runs
from gradgate.oracle.spec.lora import PROJECTIONS
from gradgate.oracle.spec.transformer import TransformerConfig

JOINED = (("q", "k", "v"), ("gate", "up"))


def transformer_runs(config: TransformerConfig) -> Runs:
    """The parameters that must be neighbours."""
    return [run for projections in JOINED for run in joined_names(config, *projections)]


class Projection:
    """It keeps no input. A backward makes that again in passing, and then hands it to `learn`."""

    def __init__(self, scope: Scope, config: TransformerConfig, *projections: str) -> None:
        self._scope, self._names = scope, [f"{PROJECTIONS[name]}.weight" for name in projections]
        self._outputs = sum(config.projection_shape(name)[0] for name in projections)
        self._inputs = config.projection_shape(projections[0])[1]
        self._adapter = Adapter.of(scope, config, *projections)
        self._reads_4_bits = scope.frozen.multiplies_packed(
            scope.positions.size, scope.full(self._names)
        )

    def forward(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        return self._product(x, True, self._adapted(x), add)

    def backward(self, dy: Tensor) -> Tensor:
        return self._product(dy, False, self._adapted_backward(dy))

    def forward_into_swiglu(self, x: Tensor) -> Widened:
        s = self._scope
        if self._folds(forward=True) and self._outputs % (2 * hopper_matmul.RUN) == 0:
            return matmul_swiglu_forward(s.p, x, s.matrix(*self._names), self._adapted(x))
        gate_up = self.forward(x)
        return Widened(gate_up, swiglu_forward(s.p, gate_up))

    def backward_through_swiglu(self, dy: Tensor, gate_up: Tensor) -> Tensor:
        """Turns `gate_up` into its gradient -> its SwiGLU, which was this projection's input."""
        s = self._scope
        if self._folds(forward=False):
            adapter = self._adapted_backward(dy)
            return matmul_swiglu_backward(s.p, dy, s.matrix(*self._names), adapter, gate_up)
        dx = self.backward(dy)
        x = s.p.empty(*dx.shape)
        swiglu_backward(s.p, dx, gate_up, x)
        return x

    def learn(self, x: Tensor) -> None:
        """Writes the gradients that need the forward's input."""
        self._scope.learn(self._names, self._dy, x)
        if self._adapter:
            self._adapter.learn(x)

    def _adapted(self, x: Tensor) -> Factors:
        return self._adapter.forward(x) if self._adapter else NO_ADAPTER

    def _adapted_backward(self, dy: Tensor) -> Factors:
        self._dy = dy
        return self._adapter.backward(dy) if self._adapter else NO_ADAPTER

    def _folds(self, forward: bool) -> bool:
        """Whether Hopper's kernel takes the product, and so the adapter and SwiGLU with it."""
        s, rank = self._scope, self._adapter.rank if self._adapter else 0
        n, k = (self._outputs, self._inputs) if forward else (self._inputs, self._outputs)
        return not self._reads_4_bits and hopper_matmul.suits(s.p, s.positions.size, n, k, rank)

    def _product(
        self, a: Tensor, forward: bool, adapter: Factors, add: Tensor | None = None
    ) -> Tensor:
        s = self._scope
        if self._folds(forward):
            return adapted_matmul(s.p, a, s.matrix(*self._names), forward, adapter, add)
        if adapter.narrow and adapter.wide:
            add = matmul(s.p, adapter.narrow, adapter.wide, transpose_b=forward, add=add)
        if self._reads_4_bits:
            return nf4_matmul(s.p, a, s.frozen.packed(s.p, s.full(self._names)), forward, add)
        return matmul(s.p, a, s.matrix(*self._names), transpose_b=forward, add=add)
