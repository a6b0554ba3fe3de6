"""Phi-3, Phi-4 and Phi-4-mini: Llama with one matrix for q, k and v, and one for gate and up."""

from dataclasses import replace
from typing import Any, ClassVar

from gradgate.oracle.spec.families.transformer import FULL, SLIDING, TransformerConfig
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.layers import Linear

_FUSED = {"q": "qkv", "gate": "gate_up"}  # by the first of the parts
_OLD_NAMES = ("su", "yarn")  # of LongRoPE


class Phi3(TransformerConfig):
    family = gguf_architecture = "phi3"
    gguf_interleaves_rope = False
    gguf_ropes = "linear", "yarn", "longrope"
    projections: ClassVar = {
        "qkv": "self_attn.qkv_proj",
        "o": "self_attn.o_proj",
        "gate_up": "mlp.gate_up_proj",
        "down": "mlp.down_proj",
    }
    # Microsoft's folders bring their own code, but transformers has the same model.
    computes = ("partial_rotary_factor", "auto_map")
    known_layer_types = FULL, SLIDING
    defaults = TransformerConfig.defaults | {
        "vocab_size": 32_064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }

    def side_by_side(self, index: int, **outputs: int) -> tuple[Linear, ...]:
        fused = self.linear(index, _FUSED[next(iter(outputs))], sum(outputs.values()))
        return (replace(fused, parts=tuple(outputs.values())),)

    @classmethod
    def read_ropes(cls, fields: Fields, length: int) -> dict[str, Any]:
        values = {"original_max_position_embeddings": 4096} | fields.values
        for key in ("rope_parameters", "rope_scaling"):
            rope = fields.inner(key)
            if rope.get("rope_type", str, rope.get("type", str)) in _OLD_NAMES:
                values[key] = rope.values | {"rope_type": "longrope"}
        return super().read_ropes(replace(fields, values=values), length)

    def gguf_keys(self) -> dict[str, Any]:
        self.gguf_needs_whole_width()
        return {}
