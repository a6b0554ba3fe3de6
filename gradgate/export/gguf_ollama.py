"""GGUF keys for the families that Ollama runs with its own code, and reads unlike llama.cpp."""

import json
from typing import Any, cast

from gradgate.export.text_side import TextSide
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.families.transformer import TransformerConfig
from gradgate.tokenization.json_tokenizer import JsonTokenizer


def ollama_keys(model: ModelConfig, text: TextSide) -> dict[str, Any]:
    """The keys to add, all of which llama.cpp passes over."""
    config = cast(TransformerConfig, model)
    match config.gguf_architecture:
        case "mistral3":
            keys = {"mistral3.rope.scaling_beta": float(config.rope.query_growth)}
            # If both are there, it takes YaRN's attention factor to be 1.
            scales = ("mscale", "mscale_all_dim") if config.rope.attention_factor == 1 else ()
            return keys | {f"mistral3.rope.scaling.{name}": 1.0 for name in scales}
        case "gemma4" if isinstance(text.tokenizer, JsonTokenizer):  # it takes no scores
            merges = json.loads(text.tokenizer.definition)["model"]["merges"]
            listed = [pair if isinstance(pair, str) else " ".join(pair) for pair in merges]
            return {"tokenizer.ggml.merges": listed} if listed else {}
    return {}
