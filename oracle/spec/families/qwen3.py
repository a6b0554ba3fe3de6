"""Qwen3: Llama with an RMSNorm on each head of q and of k."""

from dataclasses import replace

from gradgate.oracle.spec.families.qwen2 import Qwen
from gradgate.oracle.spec.layers import Attention


class Qwen3(Qwen):
    family = gguf_architecture = "qwen3"
    defaults = Qwen.defaults | {"head_dim": 128}

    def attention(self, index: int) -> Attention:
        norms = self.qk_norms(index, self.head_size, self.head_size)
        return replace(super().attention(index), qk_norms=norms)
