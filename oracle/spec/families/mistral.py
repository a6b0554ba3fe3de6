"""Mistral without a sliding window, as from 7B v0.2 on: Llama under another name."""

from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.families.transformer import TransformerConfig
from gradgate.oracle.spec.json_fields import Fields


class Mistral(TransformerConfig):
    family, gguf_architecture = "mistral", "llama"
    defaults = TransformerConfig.defaults | {
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
    }

    @classmethod
    def window_key(cls, fields: Fields, layers: int) -> str | None:
        if "sliding_window" not in fields.values:
            raise GradgateError(
                f"{fields.origin} lacks sliding_window, which then is 4096, but gradgate does not "
                "compute a sliding window; set it to null if the model has none."
            )
        return None if fields.values["sliding_window"] is None else "sliding_window"
