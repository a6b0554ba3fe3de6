"""Gemma 4, dense: Gemma 3's layers with larger global heads, shared keys and per-layer inputs."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from gradgate.oracle.spec.config import Ends
from gradgate.oracle.spec.errors import GradgateError, check_size
from gradgate.oracle.spec.families.gemma3 import Gemma
from gradgate.oracle.spec.families.transformer import FULL, SLIDING, all_but_every
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.layers import Attention, GatedMlp, Layer, LayerInputs, Linear, Sublayer
from gradgate.oracle.spec.rope import Rope

_GAIN = "layer_scalar"
_GLOBAL_SIZES = {"head_dim": "global_head_size", "num_key_value_heads": "global_kv_heads"}


@dataclass(frozen=True)
class Gemma4(Gemma):
    """Gemma 4's config.

    Layers of full attention have the `global_` sizes, unless those are 0, and `keys_are_values` is
    only for them. The last `shared_layers` take the keys and values of the last other layer of
    their type, and have MLPs of twice the width if `double_wide`.
    """

    family, gguf_architecture = "gemma4_text", "gemma4"
    gguf_ropes = ("divisors",)
    projections: ClassVar = Gemma.projections | {
        "layer_inputs": "per_layer_model_projection",  # outside the layers
        "layer_gate": "per_layer_input_gate",
        "layer_down": "per_layer_projection",
    }
    computes = (*Gemma.computes, "per_layer_config", "use_bidirectional_attention")
    defaults = Gemma.defaults | {
        "vocab_size": 262_144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
    }
    example: ClassVar[dict[str, Any]] = {
        "layers": 4,
        "layer_types": (SLIDING, FULL),
        "window": 7,
        "local_rope": Rope(100.0),
        "logit_cap": 3.0,
        "shared_layers": 2,
        "double_wide": True,
        "layer_input_width": 24,
    }

    global_head_size: int = 0
    global_kv_heads: int = 0
    keys_are_values: bool = False
    shared_layers: int = 0
    double_wide: bool = False
    layer_input_width: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in (*_GLOBAL_SIZES.values(), "shared_layers", "layer_input_width"):
            check_size(name, getattr(self, name), least=0)
        self.rope.check_fits(self.global_head_size or self.head_size)
        if self.heads % (self.global_kv_heads or 1):
            raise GradgateError(
                f"{self.heads} query heads cannot share {self.global_kv_heads} global heads evenly."
            )
        if self.shared_layers and set(self.layer_types) - set(self.layer_types[: self._unshared]):
            raise GradgateError(
                f"With {self.shared_layers} shared layers, some have none whose keys they can take."
            )

    @property
    def _unshared(self) -> int:
        return max(self.layers - self.shared_layers, 0)

    @property
    def ends(self) -> Ends:
        if not (P := self.layer_input_width):
            return super().ends
        module = self.prefix + self.projections["layer_inputs"]
        inputs = LayerInputs(
            f"{self.prefix}embed_tokens_per_layer.weight",
            self.vocab_size,
            Linear(module, "layer_inputs", self.layers * P, self.width),
            self.norm(f"{self.prefix}per_layer_projection_norm", P),
        )
        return super().ends._replace(layer_inputs=inputs)

    def layer_spec(self, index: int) -> Layer:
        at, sublayers = self.layer_prefix(index), super().layer_spec(index).sublayers
        if P := self.layer_input_width:
            down = self.linear(index, "layer_down", self.width, P)
            mlp = GatedMlp(self.side_by_side(index, layer_gate=P), down, self.activation, index)
            sublayers += (Sublayer(None, mlp, self.norm(f"{at}post_per_layer_input_norm")),)
        return Layer(at, sublayers, gain=at + _GAIN)

    def attention(self, index: int) -> Attention:
        kind, N, G = self.layer_type(index), self.head_size, self.kv_heads
        if kind == FULL:
            N, G = self.global_head_size or N, self.global_kv_heads or G
        own = self.normed_attention(index, N, G, scale=1)
        if index >= self._unshared:
            giver = max(i for i in range(self._unshared) if self.layer_type(i) == kind)
            only_q: dict[str, Any] = {"inputs": own.inputs[:1], "qk_norms": own.qk_norms[:1]}
            return replace(own, **only_q, kv_from=self.attention(giver))
        if self.keys_are_values and kind == FULL:
            own = replace(own, inputs=own.inputs[:2], keys_are_values=True)
        return replace(own, v_norm=True)

    def mlp(self, index: int) -> GatedMlp:
        is_wide = self.double_wide and index >= self._unshared
        return self.plain_mlp(index, self.ffn_width * (1 + is_wide))

    def trains(self, name: str) -> bool:
        return self.trains_base and not name.endswith(_GAIN)

    def spare_names(self) -> set[str]:
        """The keys' and values' tensors in the layers that take those of another."""
        layers = map(self.layer_prefix, range(self._unshared, self.layers))
        return {
            f"{at}self_attn.{x}.weight" for at in layers for x in ("k_proj", "v_proj", "k_norm")
        }

    def gguf_keys(self) -> dict[str, Any]:
        self.gguf_needs(bool(self.window), "layers to include sliding ones")
        givers = [self.layer_type(index) for index in range(self._unshared)][-2:]
        is_usual = givers == [SLIDING, FULL] or not self.shared_layers
        self.gguf_needs(is_usual, "shared layers to follow a sliding one and a full one")
        layers, N = range(self.layers), self.global_head_size or self.head_size
        sizes = "attention.key_length", "attention.value_length", "rope.dimension_count"
        return super().gguf_keys() | {
            **dict.fromkeys(sizes, N),
            **{f"{key}_swa": self.head_size for key in sizes},
            "attention.sliding_window_pattern": [self.layer_type(i) == SLIDING for i in layers],
            "attention.head_count_kv": [self.attention(i).kv_heads for i in layers],
            "feed_forward_length": [self.mlp(i).down.inputs for i in layers],
            "attention.shared_kv_layers": self.shared_layers,
            "embedding_length_per_layer_input": self.layer_input_width,
        }

    def shallow(self) -> Self:
        kinds = tuple(dict.fromkeys(self.layer_types))
        shared = 2 if self.shared_layers else 0
        return self.with_layers(2 + shared, layer_types=kinds, shared_layers=shared)

    def miniature(self) -> Self:
        small = super().miniature()
        return replace(
            small,
            global_kv_heads=min(self.global_kv_heads, 1),
            layer_input_width=min(self.layer_input_width, 24),
        )

    @classmethod
    def read(cls, fields: Fields) -> Self:
        config = super().read(fields)
        if config.layer_type(config.layers - 1) != FULL:
            fields.refuse("layer_types", f"the last layer of {cls.family} has {FULL}")
        if fields.get("use_bidirectional_attention", str, "vision") != "vision":
            fields.refuse("use_bidirectional_attention", "gradgate computes only causal attention")
        rows = fields.get("vocab_size_per_layer_input", int, cls.defaults["vocab_size"])
        if config.layer_input_width and rows != config.vocab_size:
            fields.refuse("vocab_size_per_layer_input", f"there are {config.vocab_size} tokens")
        return replace(config, **config._read_global_sizes(fields))

    @classmethod
    def read_own(cls, fields: Fields) -> dict[str, Any]:
        key = "hidden_size_per_layer_input"
        has_inputs = key in cls.defaults and fields.with_defaults(cls.defaults).get(key, int, 0)
        return super().read_own(fields) | {
            "keys_are_values": fields.get("attention_k_eq_v", bool, False),
            "shared_layers": fields.get("num_kv_shared_layers", int, 0),
            "double_wide": fields.get("use_double_wide_mlp", bool, False),
            "layer_input_width": int(has_inputs),
        }

    @classmethod
    def read_ropes(cls, fields: Fields, length: int) -> dict[str, Any]:
        if fields.get("rope_parameters", dict) is None:
            return {"rope": Rope(1e6, "proportional", fraction=0.25), "local_rope": Rope()}
        return super().read_ropes(fields, length)

    @classmethod
    def default_layer_types(cls, fields: Fields, layers: int) -> list[str]:
        return [*all_but_every(6, SLIDING, layers - 1), FULL]

    def _read_global_sizes(self, fields: Fields) -> dict[str, Any]:
        """Read them from two keys, or from the per_layer_config that transformers saves instead."""
        if "per_layer_config" not in fields.values:
            heads = fields.get("num_global_key_value_heads", int, 0) if self.keys_are_values else 0
            size = fields.get("global_head_dim", int, 512)
            return {"global_head_size": size, "global_kv_heads": heads}
        listed = fields.inner("per_layer_config")
        by_layer = {key.lstrip("0") or "0": listed.inner(key) for key in listed.values}
        last = by_layer.get(str(self.layers - 1), Fields({}, ""))
        alike = {str(i): last.values for i in range(self.layers) if self.layer_type(i) == FULL}
        given = {key: x.values for key, x in by_layer.items() if x.values}
        if (given and given != alike) or last.values.keys() - _GLOBAL_SIZES.keys():
            sizes = " and ".join(_GLOBAL_SIZES)
            fields.refuse("per_layer_config", f"it may only give all layers of {FULL} one {sizes}")
        return {name: last.get(key, int, 0) for key, name in _GLOBAL_SIZES.items()}


class Gemma4Unified(Gemma4):
    """The Gemma 4 that reads images and sound without towers. It has no per-layer inputs."""

    family = "gemma4_unified_text"
    defaults = Gemma.defaults | {
        "vocab_size": 262_144,
        "num_hidden_layers": 30,
        "sliding_window": 1024,
        "max_position_embeddings": 262_144,
    }
    example: ClassVar = {
        "layer_types": (FULL, SLIDING),
        "window": 7,
        "rope": Rope(100.0, "proportional", fraction=0.25),
        "local_rope": Rope(),
        "global_head_size": 64,
        "global_kv_heads": 1,
        "keys_are_values": True,
    }
