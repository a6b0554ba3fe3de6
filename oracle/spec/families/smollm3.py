"""SmolLM3: Llama in which some layers have no RoPE."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from gradgate.oracle.spec.errors import GradgateError, check_size
from gradgate.oracle.spec.families.transformer import FULL, TransformerConfig
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.layers import Attention


@dataclass(frozen=True)
class SmolLM3(TransformerConfig):
    """SmolLM3's config. RoPE is off where `rope_layers` has a 0, or in every `interval`-th."""

    family = gguf_architecture = "smollm3"
    computes = ("no_rope_layers",)
    example: ClassVar = {"interval": 2}
    defaults = TransformerConfig.defaults | {
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }

    interval: int = 4
    rope_layers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_size("no_rope_layer_interval", self.interval, least=1)
        if 0 < len(self.rope_layers) < self.layers:
            raise GradgateError(f"no_rope_layers needs an entry for each of {self.layers} layers.")

    def has_rope(self, index: int) -> bool:
        return bool(self.rope_layers[index] if self.rope_layers else (index + 1) % self.interval)

    def attention(self, index: int) -> Attention:
        llamas = super().attention(index)
        return llamas if self.has_rope(index) else replace(llamas, rope=None)

    @classmethod
    def read_own(cls, fields: Fields) -> dict[str, Any]:
        listed = fields.values.get("no_rope_layers") or []  # despite its name, 1 means RoPE
        if not isinstance(listed, list) or any(x not in (0, 1) for x in listed):
            fields.refuse("no_rope_layers", "it must be a list of 0s and 1s")
        interval = fields.get("no_rope_layer_interval", int, 4)
        return {"interval": interval, "rope_layers": tuple(map(int, listed))}

    @classmethod
    def default_layer_types(cls, fields: Fields, layers: int) -> list[str]:
        is_on = fields.get("use_sliding_window", bool)
        return super().default_layer_types(fields, layers) if is_on else [FULL] * layers

    def gguf_keys(self) -> dict[str, Any]:
        if any(self.has_rope(i) != (i % 4 < 3) for i in range(self.layers)):
            raise GradgateError("llama.cpp's SmolLM3 has no RoPE in every 4th layer; export as hf.")
        return {}

    def shallow(self) -> Self:
        kinds = [self.has_rope(index) for index in range(self.layers)]
        return replace(super().shallow(), rope_layers=(int(any(kinds)), int(all(kinds))))
