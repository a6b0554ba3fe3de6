"""The base of the families that transformers has: Llama's layers, its names and its config.json.

A family overrides what it does differently. What gradgate does not compute is refused by name.
"""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from gradgate.oracle.spec.config import MOST_LAYERS, Ends, ModelConfig
from gradgate.oracle.spec.errors import GradgateError, check_choice, check_positive, check_size
from gradgate.oracle.spec.families.features import refuse_features
from gradgate.oracle.spec.families.wrappers import PLAIN, head_prefix, prefix_of
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.layers import (
    Activation,
    Attention,
    DeltaNet,
    GatedMlp,
    Layer,
    Linear,
    RmsNorm,
    Sublayer,
)
from gradgate.oracle.spec.rope import Rope, read_rope

FULL, SLIDING = "full_attention", "sliding_attention"  # among the layer_types
SMALL_WINDOW, SMALL_LENGTH = 11, 16  # a miniature's window and original length, at most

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


@dataclass(frozen=True)
class TransformerConfig(ModelConfig):
    """A Llama-like model's config. Name a subclass as in transformers, less "ForCausalLM".

    The `layer_types` repeat for as many layers as there are. Sliding ones see a `window`, and take
    `local_rope` if there is one. `prefix` starts the name of every tensor but the head's.
    """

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
        "rms_norm_eps": 1e-6,
    }
    computes: ClassVar[tuple[str, ...]] = ()  # keys of features.py or of RoPE that it may set
    other_parts: ClassVar[tuple[str, ...]] = ()  # prefixes of tensors that transformers skips
    known_layer_types: ClassVar[tuple[str, ...]] = (FULL,)
    activation: ClassVar[Activation] = "silu"
    norm_offset: ClassVar[float] = 0.0
    example: ClassVar[dict[str, Any]] = {}  # values of its own fields for the gate and the fuzzer
    gguf_interleaves_rope: ClassVar[bool] = True  # llama.cpp pairs channels 2i and 2i + 1
    # How llama.cpp can scale this family's RoPE: by type, or by "divisors" of each frequency.
    gguf_ropes: ClassVar[tuple[str, ...]] = ("linear", "yarn")

    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float = 1e-6
    rope: Rope = field(default_factory=Rope)
    tied: bool = False
    layer_types: tuple[str, ...] = (FULL,)
    window: int = 0
    local_rope: Rope | None = None
    prefix: str = PLAIN

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("layers", "heads", "kv_heads"):
            check_size(name, getattr(self, name), least=1)
        check_size("head_size", self.head_size, least=2)
        check_positive("norm_eps", self.norm_eps)
        for rope in filter(None, (self.rope, self.local_rope)):
            rope.check_fits(self.head_size)
        for kind in self.layer_types or [""]:
            check_choice(f"Each of {self.family}'s layer_types", kind, self.known_layer_types)
        check_size("sliding_window", self.window, least=int(SLIDING in self.layer_types))
        if self.heads % self.kv_heads:
            raise GradgateError(
                f"{self.heads} query heads cannot share {self.kv_heads} key/value heads evenly."
            )
        if self.train_only or self.segment:
            flag = "--train-only" if self.train_only else "--segment"
            raise GradgateError(f"{flag} is for RWKV, so {self.family} does not take it.")

    def with_width(self, width: int) -> Self:
        """The model at another width, with its heads' number and its MLP's width to scale."""
        if width % self.head_size:
            raise GradgateError(
                f"Width {width} is not a multiple of {self.head_size}, the head size."
            )
        heads, ffn_width = (size * width // self.width for size in (self.heads, self.ffn_width))
        group = math.gcd(heads, self.heads // self.kv_heads)
        return replace(self, width=width, ffn_width=ffn_width, heads=heads, kv_heads=heads // group)

    def with_depth(self, layers: int) -> Self:
        return replace(self, layers=layers)

    @property
    def ends(self) -> Ends:
        embedding = f"{self.prefix}embed_tokens.weight"
        head = f"{head_prefix(self.prefix)}lm_head.weight"
        return Ends(embedding, self.norm(f"{self.prefix}norm"), embedding if self.tied else head)

    @property
    def layer_count(self) -> int:
        return self.layers

    def layer_type(self, index: int) -> str:
        return self.layer_types[index % len(self.layer_types)]

    def layer_spec(self, index: int) -> Layer:
        at = self.layer_prefix(index)
        token = Sublayer(self.norm(f"{at}input_layernorm"), self.token_mixer(index))
        return Layer(
            at, (token, Sublayer(self.norm(f"{at}post_attention_layernorm"), self.mlp(index)))
        )

    def token_mixer(self, index: int) -> Attention | DeltaNet:
        return self.attention(index)

    def attention(self, index: int) -> Attention:
        return self.plain_attention(index, self.head_size, self.kv_heads)

    def mlp(self, index: int) -> GatedMlp:
        return self.plain_mlp(index, self.ffn_width)

    # The parts from which families put their layers together.

    def layer_prefix(self, index: int) -> str:
        return f"{self.prefix}layers.{index}."

    def linear(self, index: int, target: str, outputs: int, inputs: int = 0) -> Linear:
        """One of the `projections`. By default it reads the residual stream."""
        module = self.layer_prefix(index) + self.projections[target]
        return Linear(module, target, outputs, inputs or self.width)

    def norm(self, module: str, width: int = 0) -> RmsNorm:
        return RmsNorm(module, width or self.width, self.norm_eps, self.norm_offset)

    def qk_norms(self, index: int, *widths: int) -> tuple[RmsNorm, ...]:
        names = (f"{self.layer_prefix(index)}self_attn.{c}_norm" for c in "qk")
        return tuple(map(self.norm, names, widths))

    def side_by_side(self, index: int, **outputs: int) -> tuple[Linear, ...]:
        """Linears that read the residual stream, by target."""
        return tuple(self.linear(index, target, count) for target, count in outputs.items())

    def plain_attention(self, index: int, N: int, G: int) -> Attention:
        inputs = self.side_by_side(index, q=self.heads * N, k=G * N, v=G * N)
        full = Attention(
            inputs, self.linear(index, "o", self.width, self.heads * N), N, G, self.rope
        )
        if self.layer_type(index) != SLIDING:
            return full
        return replace(full, window=self.window, rope=self.local_rope or self.rope)

    def plain_mlp(self, index: int, F: int) -> GatedMlp:
        down = self.linear(index, "down", self.width, F)
        return GatedMlp(self.side_by_side(index, gate=F, up=F), down, self.activation)

    # Reading and writing config.json.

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
        refuse_features(fields, cls.__name__, cls.activation, cls.computes)
        length = fields.get("max_position_embeddings", int, cls.defaults["max_position_embeddings"])
        check_size("max_position_embeddings", length, least=1)
        tied = cls.defaults.get("tie_word_embeddings", False)
        return cls(
            **sizes,
            norm_eps=fields.get("rms_norm_eps", float, cls.defaults["rms_norm_eps"]),
            tied=fields.get("tie_word_embeddings", bool, tied),
            **cls.read_ropes(fields, length),
            **cls._read_layer_types(fields, min(sizes["layers"], MOST_LAYERS)),
            **cls.read_own(fields),
        )

    @classmethod
    def read_own(cls, fields: Fields) -> dict[str, Any]:
        """The fields that this family adds, from a config.json."""
        return {}

    @classmethod
    def read_ropes(cls, fields: Fields, length: int) -> dict[str, Any]:
        return {"rope": read_rope(fields, length, cls.defaults["rope_theta"], cls.computes)}

    @classmethod
    def read_window(cls, fields: Fields) -> int | None:
        window: int | None = fields.with_defaults(cls.defaults).get("sliding_window", int)
        return window

    @classmethod
    def default_layer_types(cls, fields: Fields, layers: int) -> list[str]:
        """The types of the layers, if a config.json does not list them."""
        if cls.read_window(fields) is None or not fields.get("use_sliding_window", bool, True):
            return [FULL] * layers
        if SLIDING not in cls.known_layer_types:
            fields.refuse("sliding_window", f"{cls.family} has no sliding window")
        return [SLIDING] * layers

    @classmethod
    def _read_layer_types(cls, fields: Fields, layers: int) -> dict[str, Any]:
        kinds = fields.get("layer_types", list) or cls.default_layer_types(fields, layers)
        if other := next((kind for kind in kinds if kind not in cls.known_layer_types), None):
            raise GradgateError(
                f"{fields.origin} has {other} among its layer_types, but {cls.family} has only "
                f"{' and '.join(cls.known_layer_types)}."
            )
        if len(kinds) < layers:
            fields.refuse("layer_types", f"there are {layers} layers")
        period = next(n for n in range(1, layers + 1) if kinds[n:layers] == kinds[: layers - n])
        window = cls.read_window(fields) if SLIDING in kinds[:period] else 0
        if window is None:
            fields.refuse("layer_types", "it has no sliding_window in use")
        return {"layer_types": tuple(kinds[:period]), "window": window}

    def config_json(self, length: int) -> dict[str, Any]:
        """A config.json for a preset, which old and new versions of transformers both read."""
        has_own_fields = self.__dataclass_fields__ is not TransformerConfig.__dataclass_fields__
        if self.rope != Rope(self.rope.theta) or self.window or has_own_fields:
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
        ropes = {
            name: Rope.from_dict(x) for name in ("rope", "local_rope") if (x := fields.get(name))
        }
        return super().from_dict(fields | ropes)

    @property
    def title(self) -> str:
        return type(self).__name__

    @property
    def tuning_defaults(self) -> dict[str, Any]:
        adamw = {
            "lr": 2e-4 if self.lora else 2e-5,
            "betas": (0.9, 0.999),
            "eps": 1e-8,
            "weight_decay": 0.0,
        }
        return {"batch_size": 1, **adamw}

    def export_refusal(self, format: str) -> str | None:
        refusals = {"pth": f"A .pth holds RWKV, not {self.family}; export as hf or gguf."}
        seven = tuple(TransformerConfig.projections)
        is_like_llama = all(tuple(x.target for x in y.linears) == seven for y in self.layer_specs)
        if self.prefix != PLAIN or not is_like_llama:
            refusals["entrenar"] = (
                "entrenar's file holds only models without towers that have Llama's seven "
                f"projections in each layer, unlike this {self.title}; use PEFT's format."
            )
        if self.lora and self.lora.saved_modules:
            refusals["entrenar"] = "entrenar's file has no embedding or head; use PEFT's format."
        return refusals.get(format)

    def gguf_needs(self, condition: bool, what: str) -> None:
        if not condition:
            raise GradgateError(f"llama.cpp needs {self.title}'s {what}; export as hf.")

    def gguf_needs_whole_width(self) -> None:
        self.gguf_needs(self.heads * self.head_size == self.width, "heads to add up to its width")

    def gguf_interval(self) -> int:
        """Every how many layers one has full attention, which is all that llama.cpp can be told."""
        are_full = [self.layer_type(index) == FULL for index in range(self.layers)]
        interval = [*are_full, True].index(True) + 1
        is_regular = all(x == ((index + 1) % interval == 0) for index, x in enumerate(are_full))
        self.gguf_needs(is_regular, "layers of full attention to come at even intervals")
        return interval

    def gguf_window_keys(self) -> dict[str, Any]:
        """The keys of a family whose window llama.cpp applies. It never scales their RoPE."""
        if not self.window:
            return {}
        local = self.local_rope or self.rope
        self.gguf_needs(local == Rope(local.theta), "sliding layers to have plain RoPE")
        return {"attention.sliding_window": self.window, "rope.freq_base_swa": float(local.theta)}

    def is_carried(self, name: str) -> bool:
        is_outside = self.prefix != PLAIN and not name.startswith(self.prefix)
        if name.startswith(self.other_parts) or is_outside:
            return not (prefix_of(name) or "lm_head." in name)  # which would be misplaced
        return super().is_carried(name)

    def untied(self) -> Self:
        return replace(self, tied=False)

    def with_prefix(self, prefix: str) -> Self:
        dense = tuple(prefix + module.removeprefix(self.prefix) for module in self.unquantized)
        return replace(self, prefix=prefix, unquantized=dense)

    def shallow(self) -> Self:
        kinds = tuple(dict.fromkeys(self.layer_types))
        return self.with_layers(2, layer_types=kinds)

    def with_layers(self, count: int, **changes: Any) -> Self:
        """A model of few layers. The last of each type keeps dense whatever any of them does."""
        few = replace(self, layers=count, **changes)
        last = {few.layer_type(index): str(index) for index in range(count)}
        dense = {
            re.sub(r"(?<=layers\.)\d+", lambda x: last[self.layer_type(int(x[0]))], name)
            for name in self.unquantized
        }
        return replace(few, unquantized=tuple(sorted(dense)))

    def miniature(self) -> Self:
        kv_heads, group = min(self.kv_heads, 2), min(self.heads // self.kv_heads, 3)
        sizes: dict[str, Any] = {
            "vocab_size": 75,
            "width": 72,
            "ffn_width": 80 + self.ffn_width % 8,
            "window": min(self.window, SMALL_WINDOW),
        }
        if self.rope.long_factors or self.rope.query_growth:
            sizes["rope"] = replace(self.rope, original_length=SMALL_LENGTH)
        return replace(self, **sizes, heads=kv_heads * group, kv_heads=kv_heads)


def all_but_every(interval: int, kind: str, layers: int) -> list[str]:
    """Layers of this kind, of which every `interval`-th has full attention instead."""
    check_size("The interval between layers of full attention", interval, least=1)
    return [kind if (index + 1) % interval else FULL for index in range(layers)]
