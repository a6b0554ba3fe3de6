"""The model from the tokens up to the head."""

from gradgate.gpu.adapter import joined_names
from gradgate.gpu.layers import Norm, Scope
from gradgate.gpu.ops.embedding import embedding_backward, embedding_forward
from gradgate.gpu.ops.gated_wkv import VECTORS
from gradgate.gpu.rwkv.channel_mix import ChannelMix
from gradgate.gpu.rwkv.self_attention import SelfAttention
from gradgate.gpu.rwkv.time_mix import FirstValue, TimeMix
from gradgate.gpu.tensor import Tensor
from gradgate.gpu.token_rows import TokenRows
from gradgate.gpu.weights.layout import Runs
from gradgate.oracle.spec.config import RwkvConfig


def rwkv_runs(config: RwkvConfig) -> Runs:
    """The parameters that must be neighbours."""
    vectors = [[f"{block.prefix}att.{name}" for name in VECTORS] for block in config.blocks]
    return [*vectors, *joined_names(config, "r", "k", "v")]


class Rwkv:
    """In the first `recompute` blocks a layer keeps only its input, and the backward runs it again.

    A block has two layers. Each is x + output(hidden(x)), whose last product need not be repeated.
    """

    def __init__(self, scope: Scope, config: RwkvConfig, recompute: int = 0) -> None:
        self._root, self._recompute = scope.under(config.prefix), recompute
        self._first_norm = Norm(self._root, "blocks.0.ln0")
        self._last_norm = Norm(self._root, "ln_out")
        self._token_rows = TokenRows(scope, config)
        self._layers: list[TimeMix | SelfAttention | ChannelMix] = []
        self._idle = 0  # layers before the first that is trained
        if config.train_only == "attention":
            self._idle = 2 * [block.kind for block in config.blocks].index("attention")
        first_value = FirstValue()
        for kind, number, prefix in config.blocks:
            block = scope.under(prefix)
            if kind == "rwkv":
                self._layers.append(TimeMix(block, config, first_value, is_first=number == 0))
            else:
                self._layers.append(SelfAttention(block, config))
            self._layers.append(ChannelMix(block, config))

    def forward(self, ids: Tensor) -> Tensor:
        """ids (rows) -> the head's input (rows,C)."""
        s = self._root
        self._ids, self._inputs = ids, []
        self._token_rows.put_in_place()
        x = embedding_forward(s.p, ids, s.matrix("emb.weight"))
        x = self._first_norm.forward(x)[0]
        for layer in self._layers:
            self._inputs.append(x)
            x = layer.output.forward(layer.hidden(x), add=x)
        return self._last_norm.forward(x)[0]

    def backward(self, dy: Tensor) -> None:
        s = self._root
        dx = self._last_norm.backward(dy)
        for index, layer in reversed(list(enumerate(self._layers))[self._idle :]):
            x = self._inputs[index]
            if index // 2 < self._recompute:
                layer.output.keep(layer.hidden(x))
            dx = layer.backward(dx)
        if dtable := s.grad("emb.weight"):
            dx = self._first_norm.backward(dx)
            embedding_backward(s.p, dx, self._ids, dtable, s.accumulate)
        elif s.frozen.token_selector:
            self._token_rows.embedding_backward(self._first_norm.backward(dx), self._ids)
