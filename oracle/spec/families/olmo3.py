"""OLMo 3: norms after each mixer instead of before it, and across all heads of q and of k."""

from dataclasses import replace
from typing import Any, ClassVar

from gradgate.oracle.spec.families.transformer import (
    FULL,
    SLIDING,
    TransformerConfig,
    all_but_every,
)
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.layers import Attention, Layer, Sublayer
from gradgate.oracle.spec.rope import Rope, read_two_ropes


class Olmo3(TransformerConfig):
    family, gguf_architecture, gguf_interleaves_rope = "olmo3", "olmo2", False
    known_layer_types = FULL, SLIDING
    example: ClassVar = {"layer_types": (SLIDING, FULL), "window": 7, "local_rope": Rope(100.0)}
    defaults = TransformerConfig.defaults | {
        "vocab_size": 50_304,
        "rope_theta": 500_000.0,
        "rms_norm_eps": 1e-5,
        "sliding_window": 4096,
    }

    def layer_spec(self, index: int) -> Layer:
        at = self.layer_prefix(index)
        token = Sublayer(None, self.attention(index), self.norm(f"{at}post_attention_layernorm"))
        channel = Sublayer(None, self.mlp(index), self.norm(f"{at}post_feedforward_layernorm"))
        return Layer(at, (token, channel))

    def attention(self, index: int) -> Attention:
        widths = self.heads * self.head_size, self.kv_heads * self.head_size
        return replace(super().attention(index), qk_norms=self.qk_norms(index, *widths))

    @classmethod
    def read_ropes(cls, fields: Fields, length: int) -> dict[str, Any]:
        theta = cls.defaults["rope_theta"]
        stated = fields.inner("rope_parameters").inner("sliding_attention").get("rope_theta", float)
        if fields.get("rope_theta", float, theta) != theta and not stated:
            fields.refuse(
                "rope_theta",
                "versions of transformers disagree on whether windows take it; give "
                "rope_parameters a sliding_attention with its own rope_theta",
            )
        rope, local = read_two_ropes(fields, length, theta, theta)
        return {"rope": rope, "local_rope": local}

    @classmethod
    def default_layer_types(cls, fields: Fields, layers: int) -> list[str]:
        return all_but_every(4, SLIDING, layers)

    def gguf_keys(self) -> dict[str, Any]:
        self.gguf_needs_whole_width()
        self.gguf_needs(not self.tied, "head to be untied")
        has_one_theta = (self.local_rope or self.rope).theta == self.rope.theta
        self.gguf_needs(has_one_theta or not self.window, "layers to share one rope_theta")
        return self.gguf_window_keys() | {"attention.sliding_window_pattern": self.gguf_interval()}
