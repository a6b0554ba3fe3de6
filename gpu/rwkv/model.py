"""The model from the tokens up to the head."""

from gpu.layers import Norm, Scope
from gpu.ops.embedding import embedding_backward, embedding_forward
from gpu.rwkv.channel_mix import ChannelMix
from gpu.rwkv.self_attention import SelfAttention
from gpu.rwkv.time_mix import FirstValue, TimeMix
from gpu.tensor import Tensor
from oracle.spec.config import RwkvConfig


class Rwkv:
    def __init__(self, scope: Scope, config: RwkvConfig) -> None:
        self._root = scope.under(config.prefix)
        self._first_norm = Norm(self._root, "blocks.0.ln0")
        self._last_norm = Norm(self._root, "ln_out")
        self._layers: list[TimeMix | SelfAttention | ChannelMix] = []
        first_value = FirstValue()
        for kind, number, prefix in config.blocks:
            block = scope.under(prefix)
            if kind == "rwkv":
                self._layers.append(TimeMix(block, first_value, is_first=number == 0))
            else:
                self._layers.append(SelfAttention(block, config.chunk, config.top_k))
            self._layers.append(ChannelMix(block))

    def forward(self, ids: Tensor) -> Tensor:
        """ids (rows) -> the head's input (rows,C)."""
        s = self._root
        self._ids = ids
        x = embedding_forward(s.p, ids, s.matrix("emb.weight"))
        x = self._first_norm.forward(x)[0]
        for layer in self._layers:
            x = layer.forward(x)
        return self._last_norm.forward(x)[0]

    def backward(self, dy: Tensor) -> None:
        s = self._root
        dx = self._last_norm.backward(dy)
        for layer in reversed(self._layers):
            dx = layer.backward(dx)
        dx = self._first_norm.backward(dx)
        if dtable := s.grad("emb.weight"):
            embedding_backward(s.p, dx, self._ids, dtable, s.accumulate)
