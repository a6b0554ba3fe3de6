"""The feed-forward network with SwiGLU."""

from collections.abc import Iterable, Sequence

from gradgate.gpu.blocks.base import Block, Shared
from gradgate.gpu.blocks.norms import norm_block
from gradgate.gpu.linear.projection import Projection, joined_names
from gradgate.gpu.tensor import Tensor
from gradgate.gpu.weights.scope import Scope
from gradgate.oracle.spec.layers import (
    GatedMlp,
    Norm,
)


class MlpBlock(Block):
    def __init__(self, scope: Scope, norm: Norm, spec: GatedMlp, shared: Shared) -> None:
        self._norm = norm_block(scope, norm)
        self._gate_and_up = Projection(scope, spec.gate, spec.up)
        self.output = Projection(scope, spec.down)

    @staticmethod
    def neighbours(spec: GatedMlp) -> Iterable[Sequence[str]]:
        return joined_names(spec.gate, spec.up)

    def hidden(self, x: Tensor) -> Tensor:
        self._gate_up, hidden = self._gate_and_up.forward_swiglu(self._norm.forward(x))
        return hidden

    def recompute(self, x: Tensor) -> None:
        self._gate_up = self._gate_and_up.forward(self._norm.forward(x))

    def backward(self, dy: Tensor, dresidual: Tensor) -> Tensor:
        self.output.backward_swiglu(dy, self._gate_up)
        return self._norm.backward_from(self._gate_and_up, self._gate_up, dresidual)
