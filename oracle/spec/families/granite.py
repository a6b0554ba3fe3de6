"""IBM's Granite 3: Llama with multipliers on its embedding, attention, residuals and logits."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from gradgate.oracle.spec.config import Ends
from gradgate.oracle.spec.errors import check_positive
from gradgate.oracle.spec.families.transformer import TransformerConfig
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.layers import Attention, Layer

# Each multiplier's key in config.json, and in GGUF.
_MULTIPLIERS = {
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


@dataclass(frozen=True)
class Granite(TransformerConfig):
    """Granite's config. `attention_multiplier` replaces 1/√N, and `logits_scaling` divides."""

    family = gguf_architecture = "granite"
    example: ClassVar = dict(zip(_MULTIPLIERS, (12.0, 0.07, 0.22, 0.6), strict=True))

    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in _MULTIPLIERS:
            check_positive(name, getattr(self, name))

    @property
    def ends(self) -> Ends:
        return super().ends._replace(
            embedding_scale=self.embedding_multiplier, logit_scale=1 / self.logits_scaling
        )

    def layer_spec(self, index: int) -> Layer:
        return replace(super().layer_spec(index), residual_scale=self.residual_multiplier)

    def attention(self, index: int) -> Attention:
        rope = self.rope.with_score_scale(self.attention_multiplier, self.head_size)
        return replace(super().attention(index), rope=rope)

    @classmethod
    def read_own(cls, fields: Fields) -> dict[str, Any]:
        return {name: fields.get(name, float, 1.0) for name in _MULTIPLIERS}

    def gguf_keys(self) -> dict[str, Any]:
        return {key: float(getattr(self, name)) for name, key in _MULTIPLIERS.items()}
