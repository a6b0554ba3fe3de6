"""`config.json` in its old and new layouts. What gradgate does not compute is refused by name."""

import math
import re
import warnings
from typing import Any, NoReturn

from gradgate.formats.json_file import Fields
from gradgate.oracle.spec.errors import GradgateError, check_positive, check_size
from gradgate.oracle.spec.transformer import Family, Rope, TransformerConfig

# What transformers assumes for an absent size. None means that it follows from the others.
_LLAMA = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "max_position_embeddings": 2048,
}
_QWEN2 = _LLAMA | {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
}
_SIZES = {"llama": _LLAMA, "qwen2": _QWEN2, "qwen3": _QWEN2 | {"head_dim": 128}}
_DERIVED = ("num_key_value_heads", "head_dim")

# Keys that must be absent, null, false or zero, and what each would turn on.
_FEATURES = {
    "num_experts": "experts",
    "num_local_experts": "experts",
    "n_routed_experts": "experts",
    "num_experts_per_tok": "experts",
    "mlp_bias": "biases in the feed-forward block",
    "attention_dropout": "attention dropout",
    "attention_chunk_size": "chunked attention",
    "attn_logit_softcapping": "soft-capping",
    "final_logit_softcapping": "soft-capping",
    "rope_interleaved": "interleaved RoPE",
    "use_mrope": "multimodal RoPE",
    "no_rope_layers": "layers without RoPE",
    "add_cross_attention": "cross-attention",
    "per_layer_config": "layers that differ from each other",
}

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_ANY_ROPE = {"rope_type", "type", "rope_theta", "partial_rotary_factor", _ORIGINAL_LENGTH}
_YARN = {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"}
_ROPE_KEYS = {
    "default": _ANY_ROPE,
    "linear": _ANY_ROPE | {"factor"},
    "llama3": _ANY_ROPE | {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": _ANY_ROPE | {"factor", "finetuned", "attn_factor"} | _YARN,
}


def read_config(fields: Fields) -> TransformerConfig:
    """The model without its quantisation, which its tensors describe."""
    family = _family(fields)
    with fields.blamed():
        sizes = _sizes(fields, family)
        width, heads = sizes["hidden_size"], sizes["num_attention_heads"]
        _refuse_features(fields, family)
        _refuse_sliding_window(fields, family, sizes["num_hidden_layers"])
        return TransformerConfig(
            family=family,
            vocab_size=sizes["vocab_size"],
            width=width,
            ffn_width=sizes["intermediate_size"],
            layers=sizes["num_hidden_layers"],
            heads=heads,
            kv_heads=sizes.get("num_key_value_heads", heads),
            head_size=sizes.get("head_dim", width // heads),
            norm_eps=fields.get("rms_norm_eps", float, 1e-6),
            rope=_rope_of(fields, sizes["max_position_embeddings"]),
            tied=fields.get("tie_word_embeddings", bool, False),
        )


def config_values(config: TransformerConfig, length: int) -> dict[str, Any]:
    """For a preset, which has no such file. Old and new versions of transformers read this."""
    if config.rope != Rope(config.rope.theta):
        raise ValueError("Only a model with a config.json scales RoPE.")
    return {
        "architectures": [f"{config.family.title()}ForCausalLM"],
        "model_type": config.family,
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "intermediate_size": config.ffn_width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "max_position_embeddings": length,
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope.theta,
        "tie_word_embeddings": config.tied,
    }


def _family(fields: Fields) -> Family:
    family: Family = fields.need("model_type", str)
    if family.lower().startswith("rwkv"):
        _refuse_rwkv(fields, family)
    if "moe" in family or "mixtral" in family:
        fields.refuse("model_type", "gradgate does not compute experts")
    if family not in _SIZES:
        fields.refuse("model_type", f"gradgate computes only {', '.join(_SIZES)}")
    if {name.lower() for name in fields.get("architectures", list, [])} - {f"{family}forcausallm"}:
        fields.refuse("architectures", f"gradgate computes only {family.title()}ForCausalLM")
    if fields.inner("auto_map").values.keys() & {"AutoModel", "AutoModelForCausalLM"}:
        fields.refuse("auto_map", "gradgate never runs a model's own code")
    return family


def _refuse_rwkv(fields: Fields, family: str) -> NoReturn:
    """Refuse a conversion of RWKV for transformers, for its layout or for its version."""
    if re.match(r"rwkv[-_]?v?7", family.lower()):
        reason = (
            "gradgate reads RWKV-7 only from RWKV-LM's .pth files, not in the layout of "
            "flash-linear-attention or transformers; give the .pth that this folder was made from"
        )
    else:
        reason = "of the RWKV models gradgate computes only RWKV-7 and RWKV-X, from .pth files"
    fields.refuse("model_type", reason)


def _sizes(fields: Fields, family: Family) -> dict[str, int]:
    """Without those that follow from the others."""
    sizes = {}
    for key, default in _SIZES[family].items():
        if key in _DERIVED and key in fields.values:
            default = None  # a null is derived even where an absent key has a default
        if (size := fields.get(key, int, default)) is not None:
            check_size(key, size, least=1)
            sizes[key] = size
    return sizes


def _refuse_features(fields: Fields, family: Family) -> None:
    for key, feature in _FEATURES.items():
        if fields.values.get(key):
            fields.refuse(key, f"gradgate does not compute {feature}")
    if fields.get("attention_bias", bool) and family != "qwen2":  # whose biases are always there
        fields.refuse("attention_bias", "gradgate computes attention biases only for Qwen2")
    if fields.get("hidden_act", str, "silu") not in ("silu", "swish"):
        fields.refuse("hidden_act", "gradgate computes only silu")
    if not fields.get("is_causal", bool, True):
        fields.refuse("is_causal", "gradgate computes only causal attention")


def _refuse_sliding_window(fields: Fields, family: Family, layers: int) -> None:
    """Qwen's configs list a window that is off, or that starts after the last layer."""
    reason = "gradgate does not compute a sliding window"
    if kinds := fields.get("layer_types", list):
        if other := next((kind for kind in kinds if kind != "full_attention"), None):
            raise GradgateError(
                f"{fields.origin} has {other} among its layer_types, but gradgate computes only "
                "full_attention, without a sliding window."
            )
    elif family == "llama":
        if fields.get("sliding_window", int) and fields.get("use_sliding_window", bool, True):
            fields.refuse("sliding_window", reason)
    elif (
        fields.get("use_sliding_window", bool)
        and fields.values.get("sliding_window", 4096) is not None
        and fields.get("max_window_layers", int, 28) < layers
    ):
        fields.refuse("use_sliding_window", reason)


def _rope_of(fields: Fields, length: int) -> Rope:
    """From the new layout, the old one, or both if they agree."""
    layouts = [fields.inner(key) for key in ("rope_parameters", "rope_scaling")]
    given = [layout for layout in layouts if layout.values] or layouts[:1]
    ropes = {_rope(layout, fields, length) for layout in given}
    if len(ropes) > 1:
        raise GradgateError(
            f"{fields.origin} has both rope_parameters and rope_scaling, and they disagree; "
            "move everything into rope_parameters."
        )
    return ropes.pop()


def _rope(rope: Fields, model: Fields, length: int) -> Rope:
    type_key = "rope_type" if rope.get("rope_type", str) else "type"
    if (kind := rope.get(type_key, str, "default")) not in _ROPE_KEYS:
        rope.refuse(type_key, f"gradgate computes only the RoPE types {', '.join(_ROPE_KEYS)}")
    for key, value in rope.values.items():
        if value is not None and key not in _ROPE_KEYS[kind]:
            rope.refuse(key, f"that is no part of {kind} RoPE")
    for fields in (rope, model):
        if fields.get("partial_rotary_factor", float, 1) != 1:
            fields.refuse("partial_rotary_factor", "gradgate rotates only whole heads")

    theta = rope.get("rope_theta", float, model.get("rope_theta", float, 10_000.0))
    original = model.get(_ORIGINAL_LENGTH, int, rope.get(_ORIGINAL_LENGTH, int, length))
    check_size(_ORIGINAL_LENGTH, original, least=1)
    if kind == "default":
        return Rope(theta)
    if kind == "linear":
        return Rope(theta, kind, rope.need("factor", float))
    if kind == "llama3":
        few, many = (rope.need(f"{end}_freq_factor", float) for end in ("low", "high"))
        return Rope(theta, kind, rope.need("factor", float), original, few, many)
    factor = rope.get("factor", float, length / original)
    _note_attn_factor(rope, factor)
    return Rope(
        theta,
        kind,
        factor,
        original,
        few_turns=rope.get("beta_slow", float) or 1,
        many_turns=rope.get("beta_fast", float) or 32,
        attention_factor=rope.get("attention_factor", float, _yarn_attention(rope, factor)),
        truncate=bool(rope.get("truncate", bool, "truncate" not in rope.values)),
    )


def _note_attn_factor(rope: Fields, factor: float) -> None:
    """Say what becomes of a key that DeepSeek-R1-0528-Qwen3 has, and only older vLLMs apply.

    They multiply YaRN's own factor by it. An adapter trained so would be wrong in transformers.
    """
    given = rope.get("attn_factor", float, 1)
    if given != 1 and rope.get("attention_factor", float) is None:
        usual = _yarn_attention(rope, factor)
        warnings.warn(
            f"{rope.origin} sets attn_factor, which older versions of vLLM apply. As in "
            f"transformers, YaRN's attention factor stays {usual:.4g}; for theirs, add "
            f'"attention_factor": {usual * given:.7g} beside it.',
            stacklevel=2,
        )


def _yarn_attention(rope: Fields, factor: float) -> float:
    """The paper's 1 + 0.1 ln(factor), or DeepSeek's ratio of two such terms."""
    growth = 0.1 * math.log(max(factor, 1))
    above, below = rope.get("mscale", float), rope.get("mscale_all_dim", float)
    if not (above and below):
        return 1 + growth
    check_positive("mscale_all_dim", below)
    return (1 + above * growth) / (1 + below * growth)
