"""Qwen2 and Qwen2.5: Llama with biases on q, k and v."""

from dataclasses import replace
from typing import Any

from gradgate.oracle.spec.families.transformer import FULL, SLIDING, TransformerConfig
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.layers import Attention


class Qwen(TransformerConfig):
    """What Qwen2 shares with Qwen3."""

    gguf_interleaves_rope = False
    known_layer_types = FULL, SLIDING
    defaults = TransformerConfig.defaults | {
        "vocab_size": 151_936,
        "intermediate_size": 22_016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32_768,
        "sliding_window": 4096,
    }

    @classmethod
    def read_window(cls, fields: Fields) -> int | None:
        return super().read_window(fields) if fields.get("use_sliding_window", bool) else None

    @classmethod
    def default_layer_types(cls, fields: Fields, layers: int) -> list[str]:
        """Qwen's window is usually off, or starts after the last layer."""
        is_off = cls.read_window(fields) is None
        first = layers if is_off else fields.get("max_window_layers", int, 28)
        return [FULL if index < first else SLIDING for index in range(layers)]


class Qwen2(Qwen):
    family = gguf_architecture = "qwen2"
    computes = ("attention_bias",)  # its biases are there whatever that says

    def attention(self, index: int) -> Attention:
        llamas = super().attention(index)
        return replace(llamas, inputs=tuple(replace(x, bias=True) for x in llamas.inputs))

    def gguf_keys(self) -> dict[str, Any]:
        self.gguf_needs_whole_width()
        return {}
