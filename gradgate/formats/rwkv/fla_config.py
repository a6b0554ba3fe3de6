"""The config.json of flash-linear-attention's RWKV-7. Its variants are refused by name."""

import math
from typing import Any

from gradgate.oracle.spec.families.rwkv import RwkvConfig
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.layers import HEAD_SIZE, LowRank

# The key of config.json among a model's files. Under its own name it would limit a row to its
# max_position_embeddings and stop at its eos_token_id, but fla's converter leaves both at
# defaults that mean nothing for RWKV.
FLA_CONFIG = "fla_config.json"

_MODEL_TYPE, _ARCHITECTURE = "rwkv7", "RWKV7ForCausalLM"
# The keys of the low-rank widths in LowRank's order, with fla's defaults.
_RANKS = {
    "decay_low_rank_dim": 64,
    "a_low_rank_dim": 64,
    "v_low_rank_dim": 16,
    "gate_low_rank_dim": 128,
}
# The only value of each option that gradgate computes, which is also fla's default.
_FIXED: dict[str, tuple[Any, str]] = {
    "hidden_act": ("sqrelu", "only the squared ReLU, sqrelu"),
    "norm_first": (True, "RWKV-7 only with its norm after the embedding"),
    "norm_bias": (True, "RWKV-7's norms only with a bias"),
    "norm_eps": (1e-5, "RWKV-7's norms only with an epsilon of 1e-5"),
}
_ABSENT = {
    "attn": "fla's attention layers",
    "tie_word_embeddings": "RWKV-7 with a tied head",
    "quantization_config": "RWKV-7 that is stored quantised; give the dense model and --quantize",
}


def is_fla(fields: Fields) -> bool:
    return fields.values.get("model_type") == _MODEL_TYPE


def read_fla_config(fields: Fields) -> RwkvConfig:
    """Read a config.json. Its `auto_map` is ignored, since the published code only imports fla."""
    width, blocks = fields.need("hidden_size", int), fields.need("num_hidden_layers", int)
    _refuse_variants(fields, width)
    usual = LowRank.for_width(max(width, 0))  # which a null stands for
    ranks = (
        fields.get(key, int, null if key in fields.values else absent)
        for (key, absent), null in zip(_RANKS.items(), usual, strict=True)
    )
    by_ratio = 32 * math.ceil(int(width * fields.get("hidden_ratio", float, 4)) / 32)
    ffn_width = fields.get("intermediate_size", int, by_ratio)
    with fields.blamed():
        return RwkvConfig(fields.need("vocab_size", int), width, ffn_width, LowRank(*ranks), blocks)


def fla_config_json(config: RwkvConfig) -> dict[str, Any]:
    """The values of config.json that decide what fla computes."""
    return {
        "model_type": _MODEL_TYPE,
        "architectures": [_ARCHITECTURE],
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "intermediate_size": config.ffn_width,
        "num_hidden_layers": config.rwkv_blocks,
        "head_dim": HEAD_SIZE,
        "num_heads": config.width // HEAD_SIZE,
        **dict(zip(_RANKS, config.low_rank, strict=True)),
        **{key: value for key, (value, _) in _FIXED.items()},
        "tie_word_embeddings": False,
        "fuse_norm": False,  # the fused one normalises keys with another epsilon than RWKV-LM
    }


def _refuse_variants(fields: Fields, width: int) -> None:
    if fields.get("architectures", list, [_ARCHITECTURE]) != [_ARCHITECTURE]:
        fields.refuse("architectures", f"gradgate reads only fla's {_ARCHITECTURE}")
    for key, (value, computed) in _FIXED.items():
        if fields.values.get(key, value) != value:
            fields.refuse(key, f"gradgate computes {computed}")
    for key, feature in _ABSENT.items():
        if fields.values.get(key):
            fields.refuse(key, f"gradgate does not compute {feature}")

    # Only a null head_dim gives num_heads a say. Published files have a wrong one beside it.
    only_64 = f"gradgate computes only heads of {HEAD_SIZE}"
    if fields.values.get("head_dim", HEAD_SIZE) is None:
        if fields.need("num_heads", int) * HEAD_SIZE != width:
            fields.refuse("num_heads", only_64)
    elif fields.get("head_dim", int, HEAD_SIZE) != HEAD_SIZE:
        fields.refuse("head_dim", only_64)
    values = fields.values.get("value_dim") or width
    if any(value != width for value in (values if isinstance(values, list) else [values])):
        fields.refuse("value_dim", "gradgate computes only values as wide as hidden_size")
