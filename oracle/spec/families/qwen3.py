"""Qwen3: Llama with an RMSNorm on each head of q and of k."""

from dataclasses import replace

from gradgate.oracle.spec.families.qwen2 import Qwen
from gradgate.oracle.spec.layers import Attention, RmsNorm


class Qwen3(Qwen):
    family = gguf_architecture = "qwen3"
    defaults = Qwen.defaults | {"head_dim": 128}

    def attention(self, index: int, llamas: Attention) -> Attention:
        names = (f"model.layers.{index}.self_attn.{c}_norm" for c in "qk")
        norms = tuple(RmsNorm(name, self.head_size, self.norm_eps) for name in names)
        return replace(llamas, qk_norms=norms)
