"""Any model from the tokens up to the head, as recorded ops."""

from collections.abc import Mapping

from gradgate.gpu.blocks import BLOCKS
from gradgate.gpu.blocks.base import Block, Shared
from gradgate.gpu.blocks.norms import check_width, norm_block
from gradgate.gpu.blocks.token_rows import TokenRows
from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.embedding import embedding_backward, embedding_forward
from gradgate.gpu.ops.scale import scale
from gradgate.gpu.tensor import Tensor
from gradgate.gpu.weights.layout import Runs
from gradgate.gpu.weights.scope import Scope
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.layers import Attention, Layer


def neighbours(config: ModelConfig) -> Runs:
    """The groups of parameters that must be contiguous. Raises if no kernel takes a size."""
    mixers = [mixer for layer in config.layer_specs for _, mixer in layer.sublayers]
    runs = [run for mixer in mixers for run in BLOCKS[type(mixer)].neighbours(mixer)]
    check_width(config.ends.final_norm)
    added = {x.module for own in config.mixers(Attention) for x in (own.q, own.k, own.v)}
    if other := next((x for x in config.linears if x.bias and x.module not in added), None):
        raise GradgateError(f"The kernels add no bias to {other.module}; the cpu back end does.")
    return runs


class ResidualLayer:
    """A token mixer and a channel mixer, which each add to the residual stream."""

    def __init__(self, scope: Scope, spec: Layer, shared: Shared) -> None:
        self._p, self._scale = scope.p, spec.residual_scale
        self._token, self._channel = (
            BLOCKS[type(mixer)](scope, norm, mixer, shared) for norm, mixer in spec.sublayers
        )

    def forward(self, x: Tensor) -> Tensor:
        self._x, self._middle = x, self._add(self._token, x)
        return self._add(self._channel, self._middle)

    def backward(self, dx: Tensor, recompute: bool) -> Tensor:
        token, channel, apart = self._token, self._channel, self._channel.keeps_input
        if recompute:
            channel.recompute(self._middle if apart else self._add(token, self._x))
        dx = channel.backward(_scaled(self._p, dx, self._scale), dresidual=dx)
        if recompute and apart:
            token.recompute(self._x)
        return token.backward(_scaled(self._p, dx, self._scale), dresidual=dx)

    def _add(self, block: Block, x: Tensor) -> Tensor:
        if self._scale == 1:
            return block.output.forward(block.hidden(x), add=x)
        return scale(self._p, block.output.forward(block.hidden(x)), self._scale, add=x)


class Model:
    """A model up to its head. The first `recompute` layers run again in the backward pass.

    With `caches` the tokens continue a cached row, forward only.
    """

    def __init__(
        self, scope: Scope, recompute: int = 0, caches: Mapping[Attention, Tensor] | None = None
    ) -> None:
        self._scope, self._ends, self._recompute = scope, scope.config.ends, recompute
        first, shared = self._ends.embedding_norm, Shared(caches or {})
        self._first_norm = first and norm_block(scope, first)
        self._layers = [ResidualLayer(scope, spec, shared) for spec in scope.config.layer_specs]
        self._final_norm = norm_block(scope, self._ends.final_norm)
        self._token_rows = TokenRows(scope)

    def forward(self, ids: Tensor) -> Tensor:
        """ids (rows) -> the head's input (rows,C)."""
        s, ends, self._ids = self._scope, self._ends, ids
        self._token_rows.put_in_place()
        x = embedding_forward(s.p, ids, s.matrix(ends.embedding))
        x = _scaled(s.p, x, ends.embedding_scale)
        x = self._first_norm.forward(x) if self._first_norm else x
        for layer in self._layers:
            x = layer.forward(x)
        return _scaled(s.p, self._final_norm.forward(x), ends.logit_scale)

    def backward(self, dy: Tensor) -> None:
        s, ends = self._scope, self._ends
        dx = self._final_norm.backward(_scaled(s.p, dy, ends.logit_scale))
        for index in reversed(range(_first_trained(s.config), len(self._layers))):
            dx = self._layers[index].backward(dx, recompute=index < self._recompute)
        dtable = s.grad(ends.embedding)
        if not (dtable or s.frozen.token_selector):
            return
        dx = self._first_norm.backward(dx) if self._first_norm else dx
        dx = _scaled(s.p, dx, ends.embedding_scale)
        accumulate = s.accumulate or ends.head == ends.embedding  # a tied head has written its part
        if dtable:
            embedding_backward(s.p, dx, self._ids, dtable, accumulate)
        self._token_rows.embedding_backward(dx, self._ids, accumulate)


def _scaled(p: Program, x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else scale(p, x, factor)


def _first_trained(config: ModelConfig) -> int:
    """The first layer with anything trainable, at which the backward pass can stop."""
    trained = (config.lora or any(map(config.trains, x.shapes)) for x in config.layer_specs)
    return next((index for index, is_trained in enumerate(trained) if is_trained), 0)
