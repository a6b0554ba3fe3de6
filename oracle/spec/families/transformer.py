"""The base of the families that transformers has: Llama's layers, its names and its config.json.

A family overrides what it does differently. What gradgate does not compute is refused by name.
"""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from gradgate.oracle.spec.config import Ends, ModelConfig
from gradgate.oracle.spec.errors import GradgateError, check_positive, check_size
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.layers import Attention, GatedMlp, Layer, Linear, RmsNorm
from gradgate.oracle.spec.rope import Rope, read_rope

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

# Each size's key in config.json.
_KEYS = {
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "ffn_width": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
}

# Keys that must be absent, null, false or zero, and what each would turn on.
_FEATURES = {
    "num_experts": "experts",
    "num_local_experts": "experts",
    "n_routed_experts": "experts",
    "num_experts_per_tok": "experts",
    "mlp_bias": "biases in the feed-forward block",
    "attention_bias": "attention biases, except Qwen2's",
    "attention_dropout": "attention dropout",
    "attention_chunk_size": "chunked attention",
    "attn_logit_softcapping": "soft-capping",
    "final_logit_softcapping": "soft-capping",
    "rope_interleaved": "interleaved RoPE",
    "use_mrope": "multimodal RoPE",
    "no_rope_layers": "layers without RoPE, except SmolLM3's",
    "add_cross_attention": "cross-attention",
    "per_layer_config": "layers that differ from each other",
}


@dataclass(frozen=True)
class TransformerConfig(ModelConfig):
    """A Llama-like model's config. Name a subclass as in transformers, less "ForCausalLM"."""

    projections: ClassVar = {
        **{name: f"self_attn.{name}_proj" for name in ("q", "k", "v", "o")},
        **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    }
    initialization = "gpt2"
    export_dtype = "float32"
    peft_task = "CAUSAL_LM"
    # What transformers assumes for a key that is absent from config.json.
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 32_000,
        "hidden_size": 4096,
        "intermediate_size": 11_008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "rope_theta": 10_000.0,
    }
    computes: ClassVar[tuple[str, ...]] = ()  # the keys of _FEATURES that this family may set
    example: ClassVar[dict[str, Any]] = {}  # values of its own fields for the gate and the fuzzer
    gguf_interleaves_rope: ClassVar[bool] = True  # llama.cpp pairs channels 2i and 2i + 1

    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float = 1e-6
    rope: Rope = field(default_factory=Rope)
    tied: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("layers", "heads", "kv_heads"):
            check_size(name, getattr(self, name), least=1)
        check_size("head_size", self.head_size, least=2)
        check_positive("norm_eps", self.norm_eps)
        if self.head_size % 2:
            raise GradgateError(f"RoPE needs an even head size, not {self.head_size}.")
        if self.heads % self.kv_heads:
            raise GradgateError(
                f"{self.heads} query heads cannot share {self.kv_heads} key/value heads evenly."
            )
        if self.train_only or self.segment:
            flag = "--train-only" if self.train_only else "--segment"
            raise GradgateError(f"{flag} is for RWKV, so a {self.family} does not take it.")

    @property
    def ends(self) -> Ends:
        norm = RmsNorm("model.norm", self.width, self.norm_eps)
        return Ends(EMBEDDING, norm, EMBEDDING if self.tied else HEAD)

    @property
    def layer_count(self) -> int:
        return self.layers

    def layer_spec(self, index: int) -> Layer:
        prefix, C, F = f"model.layers.{index}.", self.width, self.ffn_width
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        shapes = (queries, C), (keys, C), (keys, C), (C, queries), (F, C), (F, C), (C, F)
        q, k, v, o, gate, up, down = (
            Linear(prefix + path, target, *shape)
            for (target, path), shape in zip(self.projections.items(), shapes, strict=True)
        )
        return Layer(
            prefix,
            RmsNorm(f"{prefix}input_layernorm", C, self.norm_eps),
            self.attention(index, Attention(q, k, v, o, self.head_size, self.rope)),
            RmsNorm(f"{prefix}post_attention_layernorm", C, self.norm_eps),
            GatedMlp(gate, up, down),
        )

    def attention(self, index: int, llamas: Attention) -> Attention:
        """This family's attention in a layer, given Llama's."""
        return llamas

    @classmethod
    def read(cls, fields: Fields) -> Self:
        """Read a config.json."""
        sizes = {name: fields.get(key, int, cls.defaults.get(key)) for name, key in _KEYS.items()}
        for name, key in _KEYS.items():
            derived = name in ("kv_heads", "head_size")
            if derived and fields.values.get(key, sizes[name]) is None:  # null, or no default
                width, heads = sizes["width"], sizes["heads"]
                sizes[name] = heads if name == "kv_heads" else width // heads
            check_size(key, sizes[name], least=1)
        cls._refuse_features(fields, sizes["layers"])
        length = fields.get("max_position_embeddings", int, cls.defaults["max_position_embeddings"])
        check_size("max_position_embeddings", length, least=1)
        tied = cls.defaults.get("tie_word_embeddings", False)
        return cls(
            **sizes,
            norm_eps=fields.get("rms_norm_eps", float, 1e-6),
            rope=read_rope(fields, length, cls.defaults["rope_theta"]),
            tied=fields.get("tie_word_embeddings", bool, tied),
            **cls.read_own(fields),
        )

    @classmethod
    def read_own(cls, fields: Fields) -> dict[str, Any]:
        """The fields that this family adds, from a config.json."""
        return {}

    @classmethod
    def window_key(cls, fields: Fields, layers: int) -> str | None:
        """The key that turns a sliding window on, if a config.json has one."""
        is_on = fields.get("sliding_window", int) and fields.get("use_sliding_window", bool, True)
        return "sliding_window" if is_on and not fields.get("layer_types", list) else None

    @classmethod
    def _refuse_features(cls, fields: Fields, layers: int) -> None:
        own = f"{cls.__name__}ForCausalLM"
        if {name.lower() for name in fields.get("architectures", list, [])} - {own.lower()}:
            fields.refuse("architectures", f"gradgate computes only {own}")
        if fields.inner("auto_map").values.keys() & {"AutoModel", "AutoModelForCausalLM"}:
            fields.refuse("auto_map", "gradgate never runs a model's own code")
        for key, feature in _FEATURES.items():
            if fields.values.get(key) and key not in cls.computes:
                fields.refuse(key, f"gradgate does not compute {feature}")
        if fields.get("hidden_act", str, "silu") not in ("silu", "swish"):
            fields.refuse("hidden_act", "gradgate computes only silu")
        if not fields.get("is_causal", bool, True):
            fields.refuse("is_causal", "gradgate computes only causal attention")
        for kind in fields.get("layer_types", list, []):
            if kind != "full_attention":
                raise GradgateError(
                    f"{fields.origin} has {kind} among its layer_types, but gradgate computes only "
                    "full_attention, without a sliding window."
                )
        if window := cls.window_key(fields, layers):
            fields.refuse(window, "gradgate does not compute a sliding window")

    def config_json(self, length: int) -> dict[str, Any]:
        """A config.json for a preset, which old and new versions of transformers both read."""
        if self.rope != Rope(self.rope.theta) or self.example:
            raise ValueError("Only a model with a config.json has settings beyond Llama's.")
        return {
            "architectures": [f"{self.title}ForCausalLM"],
            "model_type": self.family,
            **{key: getattr(self, name) for name, key in _KEYS.items()},
            "max_position_embeddings": length,
            "rms_norm_eps": self.norm_eps,
            "rope_theta": self.rope.theta,
            "tie_word_embeddings": self.tied,
        }

    def as_dict(self) -> dict[str, Any]:
        return {"family": self.family, **super().as_dict()}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        fields = {name: value for name, value in stored.items() if name != "family"}
        return super().from_dict(fields | {"rope": Rope(**fields["rope"])})

    @property
    def title(self) -> str:
        return type(self).__name__

    @property
    def tuning_defaults(self) -> dict[str, Any]:
        adamw = {
            "lr": 2e-4 if self.lora else 2e-5,
            "beta2": 0.999,
            "eps": 1e-8,
            "weight_decay": 0.0,
        }
        return {"batch_size": 1, **adamw}

    def export_refusal(self, format: str) -> str | None:
        refusals = {"pth": f"A .pth holds RWKV, not a {self.family}; export as hf or gguf."}
        return refusals.get(format)

    def shallow(self) -> Self:
        # The first layer is quantised throughout, and the second keeps dense whatever any does.
        dense = sorted({f"model.layers.1.{name.split('.', 3)[-1]}" for name in self.unquantized})
        return replace(self, layers=2, unquantized=tuple(dense))

    def miniature(self) -> Self:
        kv_heads, group = min(self.kv_heads, 2), min(self.heads // self.kv_heads, 3)
        sizes: dict[str, Any] = {
            "vocab_size": 75,
            "width": 72,
            "ffn_width": 80 + self.ffn_width % 8,
        }
        return replace(self, **sizes, heads=kv_heads * group, kv_heads=kv_heads)
