"""The model from the tokens up to the head."""

from gradgate.gpu.layers import Scope
from gradgate.gpu.ops.attention import HEAD_SIZES
from gradgate.gpu.ops.embedding import embedding_backward, embedding_forward
from gradgate.gpu.ops.rms_norm import CHANNELS, MAX_WIDTH
from gradgate.gpu.ops.rope_table import rope_table
from gradgate.gpu.tensor import Tensor
from gradgate.gpu.token_rows import TokenRows
from gradgate.gpu.transformer.layer import FeedForward, RmsNorm, SelfAttention
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.transformer import EMBEDDING, TransformerConfig


def check_sizes(config: TransformerConfig) -> None:
    """Before any weight is loaded."""
    if config.head_size not in HEAD_SIZES:
        limit = f"head sizes {', '.join(map(str, HEAD_SIZES))}, not {config.head_size}"
    elif config.width > MAX_WIDTH or config.width % CHANNELS:
        limit = f"widths that are multiples of {CHANNELS} up to {MAX_WIDTH}, not {config.width}"
    else:
        return
    raise GradgateError(f"The kernels take {limit}; the cpu back end takes any.")


class Transformer:
    """Of the first `recompute` layers only the input is kept, and the backward runs them again.

    `caches` (layers,capacity,2GN) are for generation.
    """

    def __init__(
        self,
        scope: Scope,
        config: TransformerConfig,
        recompute: int = 0,
        caches: Tensor | None = None,
    ) -> None:
        self._scope, self._tied, self._recompute = scope, config.tied, recompute
        table = rope_table(scope.p, scope.positions, config.rope, config.head_size)
        self._norm = RmsNorm(scope, "model.norm", config.norm_eps)
        self._token_rows = TokenRows(scope, config)
        self._layers = [
            (SelfAttention(own, config, table, caches and caches[i]), FeedForward(own, config))
            for i, own in enumerate(map(scope.under, config.layer_prefixes))
        ]

    def forward(self, ids: Tensor) -> Tensor:
        """ids (rows) -> the head's input (rows,C)."""
        self._ids, self._inputs = ids, []
        self._token_rows.put_in_place()
        x = embedding_forward(self._scope.p, ids, self._scope.matrix(EMBEDDING))
        for attention, feed_forward in self._layers:
            self._inputs.append(x)
            x = feed_forward.forward(attention.forward(x))
        return self._norm.forward(x)

    def backward(self, dy: Tensor) -> None:
        s, dx = self._scope, self._norm.backward(dy)
        for index, (attention, feed_forward) in reversed(list(enumerate(self._layers))):
            x = self._inputs[index]
            if index < self._recompute:
                feed_forward.keep(attention.forward(x))
            dx = attention.backward(feed_forward.backward(dx))
        if dtable := s.grad(EMBEDDING):  # a tied head has already written its part
            embedding_backward(s.p, dx, self._ids, dtable, s.accumulate or self._tied)
        self._token_rows.embedding_backward(dx, self._ids)
