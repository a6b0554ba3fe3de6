"""Qwen2 and Qwen2.5: Llama with biases on q, k and v."""

from dataclasses import replace
from typing import Any

from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.families.transformer import TransformerConfig
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.layers import Attention


class Qwen(TransformerConfig):
    """What Qwen2 shares with Qwen3."""

    gguf_interleaves_rope = False
    defaults = TransformerConfig.defaults | {
        "vocab_size": 151_936,
        "intermediate_size": 22_016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32_768,
    }

    @classmethod
    def window_key(cls, fields: Fields, layers: int) -> str | None:
        """The key of a window in use. Qwen's is usually off, or starts after the last layer."""
        is_on = (
            fields.get("use_sliding_window", bool)
            and fields.values.get("sliding_window", 4096) is not None
            and fields.get("max_window_layers", int, 28) < layers
        )
        return "use_sliding_window" if is_on and not fields.get("layer_types", list) else None


class Qwen2(Qwen):
    family = gguf_architecture = "qwen2"
    computes = ("attention_bias",)  # its biases are there whatever that says

    def attention(self, index: int, llamas: Attention) -> Attention:
        q, k, v = (replace(linear, bias=True) for linear in (llamas.q, llamas.k, llamas.v))
        return replace(llamas, q=q, k=k, v=v)

    def gguf_keys(self) -> dict[str, Any]:
        if self.heads * self.head_size != self.width:
            raise GradgateError(
                "llama.cpp needs a Qwen2's heads to add up to its width; export as hf."
            )
        return {}
