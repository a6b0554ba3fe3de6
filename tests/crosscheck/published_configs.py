"""The text model's keys in the config.json of some published models, but for LongRoPE's factors."""

from tests.gradgate_.hub_folders import FULL, SLIDING


def sizes(vocabulary, width, ffn_width, layers, heads, kv_heads, length):
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": ffn_width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": length,
        "attention_dropout": 0.0,
    }


def wrapped(model_type, name, text, **outer):
    return {
        "model_type": model_type,
        "architectures": [f"{name}ForConditionalGeneration"],
        "text_config": text,
        **outer,
    }


_GEMMA4 = {
    "model_type": "gemma4_text",
    "attention_bias": False,
    "enable_moe_block": False,
    "expert_intermediate_size": None,
    "final_logit_softcapping": 30.0,
    "global_head_dim": 512,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "num_experts": None,
    "rope_parameters": {
        FULL: {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
        SLIDING: {"rope_theta": 1e4, "rope_type": "default"},
    },
    "tie_word_embeddings": True,
    "top_k_experts": None,
    "vocab_size_per_layer_input": 262_144,
}
_GEMMA4_LARGE = _GEMMA4 | {
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}
_PHI = {
    "model_type": "phi3",
    "architectures": ["Phi3ForCausalLM"],
    "embd_pdrop": 0.0,
    "resid_pdrop": 0.0,
}

PUBLISHED = {
    "Qwen3.6-27B": wrapped(
        "qwen3_5",
        "Qwen3_5",
        sizes(248_320, 5120, 17_408, 64, 24, 4, 262_144)
        | {
            "model_type": "qwen3_5_text",
            "attn_output_gate": True,
            "full_attention_interval": 4,
            "layer_types": (["linear_attention"] * 3 + [FULL]) * 16,
            "linear_num_value_heads": 48,
            "mamba_ssm_dtype": "float32",
            "mtp_num_hidden_layers": 1,
            "mtp_use_dedicated_embeddings": False,
            "output_gate_type": "swish",
            "partial_rotary_factor": 0.25,
            "rope_parameters": {
                "mrope_interleaved": True,
                "mrope_section": [11, 11, 10],
                "partial_rotary_factor": 0.25,
                "rope_theta": 10_000_000,
                "rope_type": "default",
            },
        },
        language_model_only=False,
        tie_word_embeddings=False,
    ),
    "gemma-3-4b-it": wrapped(
        "gemma3",
        "Gemma3",
        {
            "model_type": "gemma3_text",
            "hidden_size": 2560,
            "intermediate_size": 10_240,
            "num_hidden_layers": 34,
            "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
            "sliding_window": 1024,
        },
    ),
    "gemma-4-E2B-it": wrapped(
        "gemma4",
        "Gemma4",
        _GEMMA4
        | sizes(262_144, 1536, 6144, 35, 8, 1, 131_072)
        | {
            "layer_types": ([SLIDING] * 4 + [FULL]) * 7,
            "hidden_size_per_layer_input": 256,
            "num_kv_shared_layers": 20,
            "sliding_window": 512,
            "use_double_wide_mlp": True,
            "num_global_key_value_heads": None,
            "use_bidirectional_attention": None,
        },
    ),
    "gemma-4-12B-it": wrapped(
        "gemma4_unified",
        "Gemma4Unified",
        _GEMMA4_LARGE
        | sizes(262_144, 3840, 15_360, 48, 16, 8, 262_144)
        | {
            "model_type": "gemma4_unified_text",
            "num_global_key_value_heads": 1,
        },
    ),
    "gemma-4-31B-it": wrapped(
        "gemma4",
        "Gemma4",
        _GEMMA4_LARGE
        | sizes(262_144, 5376, 21_504, 60, 32, 16, 262_144)
        | {"num_global_key_value_heads": 4},
    ),
    "Devstral-Small-2-24B": wrapped(
        "mistral3",
        "Mistral3",
        sizes(131_072, 5120, 32_768, 40, 32, 8, 393_216)
        | {
            "model_type": "ministral3",
            "head_dim": 128,
            "sliding_window": None,
            "rope_parameters": {
                "beta_fast": 32.0,
                "beta_slow": 1.0,
                "factor": 48.0,
                "llama_4_scaling_beta": 0.1,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "original_max_position_embeddings": 8192,
                "rope_theta": 1e8,
                "rope_type": "yarn",
                "type": "yarn",
            },
        },
        tie_word_embeddings=False,
    ),
    "Olmo-3.1-32B-Instruct": sizes(100_278, 5120, 27_648, 64, 40, 8, 65_536)
    | {
        "model_type": "olmo3",
        "architectures": ["Olmo3ForCausalLM"],
        "layer_types": ([SLIDING] * 3 + [FULL]) * 16,
        "rope_scaling": {
            "attention_factor": 1.2079441541679836,
            "beta_fast": 32,
            "beta_slow": 1,
            "factor": 8.0,
            "original_max_position_embeddings": 8192,
            "rope_type": "yarn",
        },
        "rope_theta": 500_000,
        "sliding_window": 4096,
    },
    "phi-4": _PHI
    | sizes(100_352, 5120, 17_920, 40, 40, 10, 16_384)
    | {
        "original_max_position_embeddings": 16_384,
        "rope_scaling": None,
        "rope_theta": 250_000.0,
        "sliding_window": None,
    },
    "Phi-4-mini-instruct": _PHI
    | sizes(200_064, 3072, 8192, 32, 24, 8, 131_072)
    | {
        "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
        "full_attn_mod": 1,
        "interpolate_factor": 1,
        "lm_head_bias": False,
        "mlp_bias": False,
        "original_max_position_embeddings": 4096,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {
            "type": "longrope",
            "long_factor": [1.118**i for i in range(48)],
            "short_factor": [1.0] * 48,
        },
        "sliding_window": 262_144,
        "tie_word_embeddings": True,
    },
}
