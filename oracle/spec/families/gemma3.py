"""Gemma 3: norms before and after each mixer, GeGLU, and a window in five layers of six."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from gradgate.oracle.spec.config import Ends
from gradgate.oracle.spec.errors import check_positive
from gradgate.oracle.spec.families.transformer import (
    FULL,
    SLIDING,
    TransformerConfig,
    all_but_every,
)
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.layers import Attention, Layer, Sublayer
from gradgate.oracle.spec.rope import Rope, read_two_ropes

_LAYERS_OF_27B = 62


@dataclass(frozen=True)
class Gemma(TransformerConfig):
    """What Gemma 3 shares with Gemma 4."""

    gguf_interleaves_rope = False
    activation = "gelu_tanh"
    known_layer_types = FULL, SLIDING
    computes: ClassVar[tuple[str, ...]] = ("final_logit_softcapping",)
    defaults = TransformerConfig.defaults | {
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }

    logit_cap: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.logit_cap:
            check_positive("final_logit_softcapping", self.logit_cap)

    @property
    def ends(self) -> Ends:
        return super().ends._replace(
            embedding_scale=math.sqrt(self.width), logit_cap=self.logit_cap
        )

    def layer_spec(self, index: int) -> Layer:
        at = self.layer_prefix(index)
        names = "input", "post_attention", "pre_feedforward", "post_feedforward"
        first, second, third, fourth = (self.norm(f"{at}{name}_layernorm") for name in names)
        token = Sublayer(first, self.attention(index), second)
        return Layer(at, (token, Sublayer(third, self.mlp(index), fourth)))

    def normed_attention(self, index: int, N: int, G: int, scale: float) -> Attention:
        """Attention with norms on q and k, and with this `scale` on its scores."""
        plain = self.plain_attention(index, N, G)
        rope = plain.rope and plain.rope.with_score_scale(scale, N)
        return replace(plain, qk_norms=self.qk_norms(index, N, N), rope=rope)

    @classmethod
    def read_own(cls, fields: Fields) -> dict[str, Any]:
        return {"logit_cap": fields.get("final_logit_softcapping", float, 0.0)}

    @classmethod
    def read_ropes(cls, fields: Fields, length: int) -> dict[str, Any]:
        local_theta = fields.get("rope_local_base_freq", float, 10_000.0)
        rope, local = read_two_ropes(fields, length, cls.defaults["rope_theta"], local_theta)
        return {"rope": rope, "local_rope": local}

    def gguf_keys(self) -> dict[str, Any]:
        self.gguf_needs(self.rope.attention_factor == 1, "RoPE to have no attention factor")
        return self.gguf_window_keys() | {"final_logit_softcapping": float(self.logit_cap)}


@dataclass(frozen=True)
class Gemma3(Gemma):
    """Gemma 3's config. The scores are divided by the square root of `query_scalar`."""

    family, gguf_architecture = "gemma3_text", "gemma3"
    gguf_ropes = ("linear",)
    norm_offset = 1.0
    defaults = Gemma.defaults | {
        "vocab_size": 262_208,
        "num_hidden_layers": 26,
        "sliding_window": 4096,
    }
    example: ClassVar = {
        "layer_types": (SLIDING, FULL),
        "window": 7,
        "local_rope": Rope(100.0),
        "query_scalar": 168,
    }

    query_scalar: float = 256

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("query_pre_attn_scalar", self.query_scalar)

    def attention(self, index: int) -> Attention:
        return self.normed_attention(index, self.head_size, self.kv_heads, self.query_scalar**-0.5)

    @classmethod
    def read_own(cls, fields: Fields) -> dict[str, Any]:
        scalar = fields.get("query_pre_attn_scalar", float, 256)
        return super().read_own(fields) | {"query_scalar": scalar}

    @classmethod
    def default_layer_types(cls, fields: Fields, layers: int) -> list[str]:
        return all_but_every(fields.get("sliding_window_pattern", int, 6), SLIDING, layers)

    def gguf_keys(self) -> dict[str, Any]:
        """llama.cpp guesses `query_scalar`, so a factor on q and k corrects any other."""
        keys = super().gguf_keys() | {"attention.sliding_window_pattern": self.gguf_interval()}
        guessed = self.width // self.heads if self.layers == _LAYERS_OF_27B else self.head_size
        if guessed != self.query_scalar:
            keys["rope.scaling.attn_factor"] = (guessed / self.query_scalar) ** 0.25
        return keys
