"""Any model from the tokens up to the head, as recorded ops."""

from gradgate.gpu.blocks import BLOCKS
from gradgate.gpu.blocks.base import Shared
from gradgate.gpu.blocks.layer_inputs import LayerInputsBlock
from gradgate.gpu.blocks.norms import check_width, norm_block
from gradgate.gpu.blocks.residual import ResidualLayer, scaled
from gradgate.gpu.blocks.token_rows import TokenRows
from gradgate.gpu.ops.embedding import embedding_backward, embedding_forward
from gradgate.gpu.tensor import Tensor
from gradgate.gpu.weights.layout import Runs
from gradgate.gpu.weights.scope import Scope
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.layers import Attention

EMBEDDING, HEAD = "embedding", "head"  # what reports call the parts round the layers


def neighbours(config: ModelConfig) -> Runs:
    """The groups of parameters that must be contiguous. Raises if no kernel takes a size."""
    mixers = [x.mixer for layer in config.layer_specs for x in layer.sublayers]
    runs = [run for mixer in mixers for run in BLOCKS[type(mixer)].neighbours(mixer)]
    check_width(config.ends.final_norm)
    if inputs := config.ends.layer_inputs:
        check_width(inputs.norm)
    added = {x.module for own in config.mixers(Attention) for x in own.inputs}
    if other := next((x for x in config.linears if x.bias and x.module not in added), None):
        raise GradgateError(f"The kernels add no bias to {other.module}; the cpu back end does.")
    return runs


class Model:
    """A model up to its head. The first `recompute` layers run again in the backward pass."""

    def __init__(self, scope: Scope, recompute: int = 0) -> None:
        self._scope, self._ends, self._recompute = scope, scope.config.ends, recompute
        self._shared = shared = Shared()
        first, inputs = self._ends.embedding_norm, self._ends.layer_inputs
        self._first_norm = first and norm_block(scope, first)
        self._layer_inputs = inputs and LayerInputsBlock(scope, inputs)
        self._layers = [ResidualLayer(scope, spec, shared) for spec in scope.config.layer_specs]
        self._final_norm = norm_block(scope, self._ends.final_norm)
        self._token_rows = TokenRows(scope)

    def forward(self, ids: Tensor) -> Tensor:
        """ids (rows) -> the head's input (rows,C)."""
        s, ends, self._ids = self._scope, self._ends, ids
        s.p.layer = EMBEDDING
        self._token_rows.put_in_place()
        x = embedding_forward(s.p, ids, s.matrix(ends.embedding))
        x = scaled(s.p, x, ends.embedding_scale)
        x = self._first_norm.forward(x) if self._first_norm else x
        if self._layer_inputs:
            self._shared.layer_inputs = self._layer_inputs.forward(x, ids)
        for layer in self._layers:
            x = layer.forward(x)
        s.p.layer = HEAD
        return scaled(s.p, self._final_norm.forward(x), ends.logit_scale)

    def backward(self, dy: Tensor) -> None:
        s, ends = self._scope, self._ends
        dx = self._final_norm.backward(scaled(s.p, dy, ends.logit_scale))
        for index in reversed(range(_first_trained(s.config), len(self._layers))):
            dx = self._layers[index].backward(dx, recompute=index < self._recompute)
        s.p.layer = EMBEDDING
        if self._layer_inputs and self._shared.dlayer_inputs:
            dx = self._layer_inputs.backward(self._shared.dlayer_inputs, dx)
        dtable = s.grad(ends.embedding)
        if not (dtable or s.frozen.token_selector):
            return
        dx = self._first_norm.backward(dx) if self._first_norm else dx
        dx = scaled(s.p, dx, ends.embedding_scale)
        accumulate = s.accumulate or s.config.is_tied  # a tied head has written its part
        if dtable:
            embedding_backward(s.p, dx, self._ids, dtable, accumulate)
        self._token_rows.embedding_backward(dx, self._ids, accumulate)


def _first_trained(config: ModelConfig) -> int:
    """The first layer with anything trainable, at which the backward pass can stop."""
    trained = (config.lora or any(map(config.trains, x.shapes)) for x in config.layer_specs)
    return next((index for index, is_trained in enumerate(trained) if is_trained), 0)
