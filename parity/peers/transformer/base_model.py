"""A model of random weights that transformers can load, without gigabytes on a disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import Tensor
from transformers import AutoConfig, PreTrainedModel, PreTrainedTokenizerFast

from gradgate.oracle.spec.families.gemma3 import Gemma3
from gradgate.oracle.spec.families.qwen3_5 import Qwen3_5
from gradgate.oracle.spec.families.transformer import FULL, SLIDING, TransformerConfig
from gradgate.oracle.spec.parameters import Parameter, parameter_table
from gradgate.oracle.spec.rope import Rope

CONTEXT = 40_960  # Qwen3's, and less than the others'
WEIGHT_STD = 0.02
SPECIAL_TOKENS = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}


@contextmanager
def random_folder(config: TransformerConfig, device: torch.device) -> Iterator[str]:
    """Yield a model's folder without weights. Loading it draws random ones on the device."""
    load = PreTrainedModel.from_pretrained.__func__  # Unsloth replaces the model's own class

    def load_random(kind: Any, /, folder: str, **options: Any) -> Any:
        if Path(folder).resolve() != Path(own_folder).resolve():  # Unsloth's copy in FP8
            return load(kind, folder, **options)
        return load(kind, None, state_dict=random_weights(config, device), **options)

    with (
        TemporaryDirectory(prefix=f"{config.family}-", dir=".") as own_folder,
        patch.object(PreTrainedModel, "from_pretrained", classmethod(load_random)),
    ):
        their_config(config).save_pretrained(own_folder)
        _tokenizer().save_pretrained(own_folder)
        yield own_folder


def random_weights(config: TransformerConfig, device: torch.device) -> dict[str, Tensor]:
    def random(p: Parameter) -> Tensor:
        has_offset = config.norm_offset and "linear_attn" not in p.name
        mean = 1.0 if len(p.shape) == 1 and not has_offset else 0.0  # so that norms scale by 1
        return torch.empty(p.shape, dtype=torch.bfloat16, device=device).normal_(mean, WEIGHT_STD)

    table = parameter_table(replace(config, lora=None, quantize=None))
    return {name: random(parameter) for name, parameter in table.items()}


def their_config(config: TransformerConfig) -> Any:
    """Return the config as transformers has it."""
    common = {
        "architectures": [f"{type(config).__name__}ForCausalLM"],
        "dtype": "bfloat16",
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "intermediate_size": config.ffn_width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "rms_norm_eps": config.norm_eps,
        "rope_parameters": _their_rope(config.rope),
        "layer_types": [config.layer_type(index) for index in range(config.layers)],
        "max_position_embeddings": CONTEXT,
        "tie_word_embeddings": config.tied,
        "use_cache": False,
    }
    return AutoConfig.for_model(config.family, **common | _own_settings(config))


def _own_settings(config: TransformerConfig) -> dict[str, Any]:
    if isinstance(config, Qwen3_5):
        return {
            "linear_num_key_heads": config.delta_key_heads,
            "linear_num_value_heads": config.delta_heads,
            "linear_key_head_dim": config.delta_key_size,
            "linear_value_head_dim": config.delta_value_size,
            "linear_conv_kernel_dim": config.taps,
        }
    if isinstance(config, Gemma3):
        ropes = {FULL: config.rope, SLIDING: config.local_rope or config.rope}
        return {
            "rope_parameters": {kind: _their_rope(rope) for kind, rope in ropes.items()},
            "sliding_window": config.window,
            "query_pre_attn_scalar": config.query_scalar,
        }
    return {}


def _their_rope(rope: Rope) -> dict[str, Any]:
    optional = {"factor": rope.factor, "partial_rotary_factor": rope.fraction}
    in_use = {key: value for key, value in optional.items() if value != 1}
    return {"rope_type": rope.kind, "rope_theta": rope.theta} | in_use


def _tokenizer() -> PreTrainedTokenizerFast:
    """Make a minimal tokenizer, since Unsloth loads one. No text passes through it."""
    vocabulary = {token: number for number, token in enumerate(SPECIAL_TOKENS.values())}
    words = Tokenizer(WordLevel(vocabulary, SPECIAL_TOKENS["unk_token"]))
    return PreTrainedTokenizerFast(tokenizer_object=words, **SPECIAL_TOKENS)
