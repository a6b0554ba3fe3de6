"""A Qwen3 of random weights that transformers can load, without gigabytes on a disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import Tensor
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

from gradgate.oracle.spec.families.transformer import TransformerConfig
from gradgate.oracle.spec.parameters import parameter_table

CONTEXT = 40_960  # Qwen3's
WEIGHT_STD = 0.02
SPECIAL_TOKENS = {"unk_token": "<unk>", "eos_token": "<eos>", "pad_token": "<pad>"}


@contextmanager
def random_folder(config: TransformerConfig, device: torch.device) -> Iterator[str]:
    """Yield a model's folder without weights. Loading it draws random ones on the device."""
    load = Qwen3ForCausalLM.from_pretrained

    def load_random(folder: str, **options: Any) -> Any:
        return load(None, state_dict=random_weights(config, device), **options)

    with (
        TemporaryDirectory(prefix="qwen3-", dir=".") as folder,
        patch.object(Qwen3ForCausalLM, "from_pretrained", load_random),
    ):
        _their_config(config).save_pretrained(folder)
        _tokenizer().save_pretrained(folder)
        yield folder


def random_weights(config: TransformerConfig, device: torch.device) -> dict[str, Tensor]:
    def random(shape: tuple[int, ...]) -> Tensor:
        mean = 1.0 if len(shape) == 1 else 0.0  # a vector is a norm's scale
        return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(mean, WEIGHT_STD)

    table = parameter_table(replace(config, lora=None, quantize=None))
    return {name: random(parameter.shape) for name, parameter in table.items()}


def _their_config(config: TransformerConfig) -> Qwen3Config:
    return Qwen3Config(
        architectures=["Qwen3ForCausalLM"],
        dtype="bfloat16",
        vocab_size=config.vocab_size,
        hidden_size=config.width,
        intermediate_size=config.ffn_width,
        num_hidden_layers=config.layers,
        num_attention_heads=config.heads,
        num_key_value_heads=config.kv_heads,
        head_dim=config.head_size,
        rms_norm_eps=config.norm_eps,
        rope_parameters={"rope_type": "default", "rope_theta": config.rope.theta},
        max_position_embeddings=CONTEXT,
        tie_word_embeddings=config.tied,
        use_cache=False,
    )


def _tokenizer() -> PreTrainedTokenizerFast:
    """Make a minimal tokenizer, since Unsloth loads one. No text passes through it."""
    vocabulary = {token: number for number, token in enumerate(SPECIAL_TOKENS.values())}
    words = Tokenizer(WordLevel(vocabulary, SPECIAL_TOKENS["unk_token"]))
    return PreTrainedTokenizerFast(tokenizer_object=words, **SPECIAL_TOKENS)
