"""The feed-forward network with SwiGLU, or with one of its variants."""

from collections.abc import Iterable, Sequence

from gradgate.gpu.blocks.base import Block, Shared
from gradgate.gpu.blocks.heads import HeadMover
from gradgate.gpu.blocks.norms import norm_before
from gradgate.gpu.linear.projection import Projection, joined_names
from gradgate.gpu.ops.fp8 import Forms
from gradgate.gpu.ops.swiglu import swiglu_forward
from gradgate.gpu.tensor import Tensor
from gradgate.gpu.weights.scope import Scope
from gradgate.oracle.spec.layers import GatedMlp, Norm


class MlpBlock(Block):
    """If `up` is a layer's input, the two halves of `gate_up` move like two heads."""

    _gate_up: Tensor

    def __init__(self, scope: Scope, norm: Norm | None, spec: GatedMlp, shared: Shared) -> None:
        self._p, self._spec, self._shared = scope.p, spec, shared
        self._norm, self._mover = (
            norm_before(scope, norm),
            HeadMover(scope.p, shared, spec.down.inputs),
        )
        self._project = Projection(scope, *spec.inputs)
        self.output = Projection(scope, spec.down)

    @staticmethod
    def neighbours(spec: GatedMlp) -> Iterable[Sequence[str]]:
        return joined_names(*spec.inputs)

    def hidden(self, x: Tensor) -> Tensor:
        activation = self._spec.activation
        if self._spec.layer_input is not None:
            self.recompute(x)
            return swiglu_forward(self._p, self._gate_up, activation)
        normed, forms = self._norm.forward_to(self._project, x), self.output.input_forms
        self._gate_up, hidden = self._project.forward_swiglu(normed, activation, forms)
        return hidden

    def recompute(self, x: Tensor) -> None:
        self._gate_up = self._project.forward(self._norm.forward_to(self._project, x))
        if (index := self._spec.layer_input) is not None:
            assert self._shared.layer_inputs
            self._gate_up = self._mover.take(self._gate_up, (self._shared.layer_inputs, [index]))

    def backward(self, dy: Tensor, dresidual: Tensor) -> Tensor:
        shared, take, dprojected = self._shared, self._mover.take, self._gate_up
        is_whole = self._spec.layer_input is None
        forms = self._project.input_forms if is_whole else Forms.VALUES
        self.output.backward_swiglu(dy, self._gate_up, self._spec.activation, forms)
        if not is_whole:
            later = [shared.dlayer_inputs] if shared.dlayer_inputs else []
            shared.dlayer_inputs = take((self._gate_up, [1]), *later)
            dprojected = take((self._gate_up, [0]))
        return self._norm.backward_from(self._project, dprojected, dresidual)
