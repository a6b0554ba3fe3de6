"""Mistral, Ministral and Ministral 3: Llama with a sliding window in all layers, some or none."""

from typing import Any, ClassVar

from gradgate.oracle.spec.families.transformer import FULL, SLIDING, TransformerConfig
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.rope import Rope


class Mistral(TransformerConfig):
    family, gguf_architecture = "mistral", "llama"
    gguf_ropes = "linear", "yarn", "divisors"
    known_layer_types = FULL, SLIDING
    example: ClassVar = {"layer_types": (SLIDING,), "window": 7}
    defaults = TransformerConfig.defaults | {
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    }


class Ministral(Mistral):
    family = "ministral"
    example: ClassVar = {"layer_types": (FULL, SLIDING), "window": 4}


class Ministral3(Mistral):
    """Its queries grow with their position, which is part of its `Rope`."""

    family, gguf_architecture = "ministral3", "mistral3"
    computes = ("llama_4_scaling_beta", "max_position_embeddings")
    example: ClassVar = {"rope": Rope(1e6, "yarn", 16, original_length=5, query_growth=0.4)}
    defaults = Mistral.defaults | {
        "vocab_size": 131_072,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    }

    @classmethod
    def read_ropes(cls, fields: Fields, length: int) -> dict[str, Any]:
        if fields.get("rope_parameters", dict) or fields.get("rope_scaling", dict):
            return super().read_ropes(fields, length)
        return {"rope": Rope(1e6, "yarn", 16.0, original_length=16_384, query_growth=0.1)}

    @classmethod
    def read_own(cls, fields: Fields) -> dict[str, Any]:
        implied = set(cls.default_layer_types(fields, 1))
        if set(fields.get("layer_types", list, [])) - implied:
            fields.refuse("layer_types", "in a ministral3 only sliding_window decides those")
        return {}

    def gguf_keys(self) -> dict[str, Any]:
        return {
            "attention.temperature_scale": float(self.rope.query_growth),
            "rope.scaling.original_context_length": self.rope.original_length,
        }
