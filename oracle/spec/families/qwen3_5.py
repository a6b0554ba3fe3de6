"""Qwen3.5, dense: Gated DeltaNet in three layers of four, and gated attention in the fourth."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from gradgate.oracle.spec.errors import GradgateError, check_size
from gradgate.oracle.spec.families.transformer import FULL, TransformerConfig, all_but_every
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.layers import Attention, DeltaNet, RmsNorm

LINEAR = "linear_attention"

# The key in config.json of each of Gated DeltaNet's sizes.
_KEYS = {
    "delta_key_heads": "linear_num_key_heads",
    "delta_heads": "linear_num_value_heads",
    "delta_key_size": "linear_key_head_dim",
    "delta_value_size": "linear_value_head_dim",
    "taps": "linear_conv_kernel_dim",
}


@dataclass(frozen=True)
class Qwen3_5(TransformerConfig):  # noqa: N801, as in transformers
    """Qwen3.5's config. For text, its multimodal RoPE is the plain one."""

    family, gguf_architecture, gguf_interleaves_rope = "qwen3_5_text", "qwen35", False
    projections: ClassVar = TransformerConfig.projections | {
        **{name: f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "b", "a")},
        "out": "linear_attn.out_proj",
    }
    norm_offset = 1.0
    computes = ("partial_rotary_factor", "mrope_section", "mrope_interleaved")
    other_parts = "mtp.", "model.visual."  # the first predicts further tokens
    known_layer_types = FULL, LINEAR
    defaults = TransformerConfig.defaults | {
        "vocab_size": 248_320,
        "intermediate_size": 12_288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32_768,
    }
    example: ClassVar = {"layer_types": (LINEAR, FULL)} | dict(
        zip(_KEYS, (1, 3, 32, 32, 4), strict=True)
    )

    delta_key_heads: int = 16
    delta_heads: int = 32
    delta_key_size: int = 128
    delta_value_size: int = 128
    taps: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, key in _KEYS.items():
            check_size(key, getattr(self, name), least=1)
        if self.delta_heads % self.delta_key_heads:
            raise GradgateError(
                f"{self.delta_heads} value heads cannot share {self.delta_key_heads} key heads "
                "evenly."
            )

    @property
    def title(self) -> str:
        return "Qwen3.5"

    def token_mixer(self, index: int) -> Attention | DeltaNet:
        if self.layer_type(index) == FULL:
            return self.attention(index)
        at, H = f"{self.layer_prefix(index)}linear_attn.", self.delta_heads
        keys, values = self.delta_key_heads * self.delta_key_size, H * self.delta_value_size
        qkv, z, b, a = self.side_by_side(index, qkv=2 * keys + values, z=values, b=H, a=H)
        qkv = replace(qkv, parts=(keys, keys, values))
        norm = RmsNorm(f"{at}norm", self.delta_value_size, self.norm_eps)  # without an offset
        o = self.linear(index, "out", self.width, values)
        return DeltaNet(at, qkv, z, b, a, norm, o, self.delta_key_heads, self.taps)

    def attention(self, index: int) -> Attention:
        llamas, N = super().attention(index), self.head_size
        q, *others = llamas.inputs
        inputs = replace(q, outputs=2 * q.outputs), *others
        return replace(llamas, inputs=inputs, gated=True, qk_norms=self.qk_norms(index, N, N))

    def gguf_keys(self) -> dict[str, Any]:
        is_square = self.delta_key_size == self.delta_value_size
        self.gguf_needs(is_square, "linear layers to have keys and values of one size")
        pairs = self.rope.rotated(self.head_size) // 2  # which time, height and width take in turn
        return {
            "rope.dimension_sections": [*(len(range(axis, pairs, 3)) for axis in range(3)), 0],
            "full_attention_interval": self.gguf_interval(),
            "ssm.conv_kernel": self.taps,
            "ssm.state_size": self.delta_key_size,
            "ssm.group_count": self.delta_key_heads,
            "ssm.time_step_rank": self.delta_heads,
            "ssm.inner_size": self.delta_heads * self.delta_value_size,
        }

    def miniature(self) -> Self:
        key_heads, group = min(self.delta_key_heads, 2), self.delta_heads // self.delta_key_heads
        heads = key_heads * min(group, 3)
        return replace(super().miniature(), delta_key_heads=key_heads, delta_heads=heads)

    @classmethod
    def read_own(cls, fields: Fields) -> dict[str, Any]:
        if not fields.get("attn_output_gate", bool, True):
            fields.refuse("attn_output_gate", "a Qwen3.5 always gates its attention")
        if fields.get("output_gate_type", str, "silu") not in ("silu", "swish"):
            fields.refuse("output_gate_type", "gradgate computes only swish")
        return {name: fields.get(key, int, getattr(cls, name)) for name, key in _KEYS.items()}

    @classmethod
    def read_ropes(cls, fields: Fields, length: int) -> dict[str, Any]:
        return super().read_ropes(fields.with_defaults({"partial_rotary_factor": 0.25}), length)

    @classmethod
    def default_layer_types(cls, fields: Fields, layers: int) -> list[str]:
        return all_but_every(fields.get("full_attention_interval", int, 4), LINEAR, layers)
