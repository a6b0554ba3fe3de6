"""Small random models of the families with windows, gates or towers, laid out as on the Hub."""

import json

import numpy as np
from ml_dtypes import bfloat16

from gradgate.oracle.spec.families import read_config
from gradgate.oracle.spec.json_fields import Fields
from tests.gradgate_.models import random_weights, write_model

FULL, SLIDING = "full_attention", "sliding_attention"
WINDOW = 5
SIZES = {
    "vocab_size": 264,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "pad_token_id": None,
}
_LOCAL = {"sliding_window": WINDOW, "layer_types": [SLIDING, FULL]}
_GEMMA4 = _LOCAL | {"global_head_dim": 32, "final_logit_softcapping": 3.0}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 8,
}
# By model_type: the text model's keys.
TEXT = {
    "mistral": {"sliding_window": WINDOW},
    "olmo3": _LOCAL | {"rope_scaling": _YARN | {"rope_theta": 500_000.0}},
    "phi3": {
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 64,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1 + i / 9 for i in range(6)],
            "long_factor": [2.0 + i for i in range(6)],
        },
    },
    "mistral3": {
        "model_type": "ministral3",
        "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3},
    },
    "gemma3": _LOCAL
    | {"query_pre_attn_scalar": 11, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4": _GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 264,
    },
    "gemma4_unified": _GEMMA4
    | {"num_key_value_heads": 2, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "qwen3_5": {
        "full_attention_interval": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "partial_rotary_factor": 0.5,
    },
}
TOWERS = {
    "mistral3": "vision_tower.transformer.layers.0.attention",
    "gemma3": "vision_tower.vision_model.encoder.layers.0.self_attn",
    "gemma4": "model.audio_tower.layers.0.self_attn",
    "gemma4_unified": "model.vision_embedder",
    "qwen3_5": "mtp.layers.0.self_attn",
}


def hub_config(model_type, /, **changes):
    """The values of config.json. The `changes` are the text model's."""
    text = SIZES | TEXT[model_type] | changes
    return {"model_type": model_type} | ({"text_config": text} if model_type in TOWERS else text)


def config_from(values):
    return read_config(Fields.parse(json.dumps(values), "config.json"))


def tower_tensors(model_type):
    """In types and with values that the text model could not have."""
    tensors = {
        "q_proj.weight": np.linspace(-1, 1, 15).astype(bfloat16).reshape(3, 5),
        "input_max": np.array(np.inf, np.float32),
        "position_ids": np.arange(3),
    }
    at = TOWERS.get(model_type)
    return {f"{at}.{name}": tensor for name, tensor in tensors.items()} if at else {}


def write_hub_model(folder, model_type, prefix=None, more=None, **changes):
    config = config_from(values := hub_config(model_type, **changes))
    weights = random_weights(config.with_prefix(prefix or config.prefix))
    for name in (name for name in weights if name.endswith("layer_scalar")):
        weights[name] = (1 + weights[name]).astype(bfloat16)
    write_model(folder, weights=weights | tower_tensors(model_type) | (more or {}), dtype=None)
    (folder / "config.json").write_text(json.dumps(values))
    return folder
