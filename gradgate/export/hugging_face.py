"""A folder that transformers loads: config, safetensors, tokenizer, template and stop tokens."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gradgate.export.dtypes import FLOATS, rounded
from gradgate.export.merging import Merged
from gradgate.export.text_side import TextSide
from gradgate.formats.hf_config import config_values
from gradgate.formats.hf_model import INDEX, SINGLE, TOKENIZER
from gradgate.formats.hub import CONFIG
from gradgate.formats.safetensors_file import write_safetensors
from gradgate.formats.tokenizer_config import (
    GENERATION_CONFIG,
    SPECIAL_TOKENS,
    TEMPLATE,
    TOKENIZER_CONFIG,
    companion_fields,
)
from gradgate.inference import context_length
from gradgate.sources import Source
from gradgate.tokenizer import BYTES
from oracle.spec.parameters import Shape
from oracle.spec.transformer import TransformerConfig

SHARD_BYTES = 5 * 10**9


def write_folder(folder: Path, source: Source, text: TextSide | None, dtype: str) -> None:
    files = {CONFIG: _config(source, text, dtype), **_text_files(source, text)}
    for name, content in files.items():
        _write(folder / name, content)
    _write_weights(folder, Merged(source), dtype)


def _write_weights(folder: Path, merged: Merged, dtype: str) -> None:
    """A tensor that is larger than a shard gets one to itself."""
    shards: list[dict[str, Shape]] = []
    total = room = 0
    for name, shape in merged.shapes.items():
        if (size := math.prod(shape) * FLOATS[dtype].itemsize) > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = shape
        total, room = total + size, room - size

    places: dict[str, str] = {}
    is_sharded = len(shards) > 1
    for number, shapes in enumerate(shards, 1):
        shard = f"model-{number:05}-of-{len(shards):05}.safetensors" if is_sharded else SINGLE
        with (folder / shard).open("wb") as file:
            write_safetensors(file, shapes, FLOATS[dtype], lambda n: rounded(merged[n], dtype, n))
        places |= dict.fromkeys(shapes, shard)
    if is_sharded:
        _write(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})


def _config(source: Source, text: TextSide | None, dtype: str) -> dict[str, Any]:
    """The base's own keys stay, as other tools may need some that gradgate does not read."""
    config = source.config
    assert isinstance(config, TransformerConfig)
    values = companion_fields(source.companions, CONFIG).values
    if not values:
        values = config_values(config, context_length(source))
        values |= {"bos_token_id": None, "eos_token_id": None} | (_token_ids(text) if text else {})
    values.pop("quantization_config", None)
    # transformers reads the first since 4.56, and many other tools still read the second.
    return values | {"dtype": dtype, "torch_dtype": dtype, "tie_word_embeddings": config.tied}


def _text_files(source: Source, text: TextSide | None) -> dict[str, Any]:
    """The tokenizer and its companions by name, each as text or as a JSON object."""
    companions = source.companions
    kept = {n: companions[n] for n in (GENERATION_CONFIG, SPECIAL_TOKENS) if n in companions}
    if text is None:
        return kept
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **text.tokens}
    own = companion_fields(companions, TOKENIZER_CONFIG).values
    settings |= {key: value for key, value in own.items() if value is not None}
    settings.pop("chat_template", None)  # which older tools would take instead of the run's
    generation = companion_fields(companions, GENERATION_CONFIG).values
    definition = text.tokenizer.definition
    files: dict[str, Any] = {
        TOKENIZER: _byte_tokenizer() if definition == BYTES else definition,
        TOKENIZER_CONFIG: settings,
        GENERATION_CONFIG: generation | _token_ids(text),
    }
    if text.templates.keys() == {"default"}:
        files[TEMPLATE] = text.templates["default"]
    elif text.templates:
        files[TOKENIZER_CONFIG] = settings | {"chat_template": text.listed_templates}
    return kept | files


def _token_ids(text: TextSide) -> dict[str, Any]:
    ids = {"bos_token_id": text.tokenizer.start_of_text[:1], "eos_token_id": text.stop_ids}
    return {key: some if len(some) > 1 else some[0] for key, some in ids.items() if some}


def _byte_tokenizer() -> dict[str, Any]:
    """Byte-level BPE without merges. Its alphabet gives invisible bytes the letters from 256 on.

    It is spelled out because `tokenizers` has no table from bytes to those letters.
    """
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    invisible = [byte for byte in range(256) if byte not in visible]
    letters = [chr(b if b in visible else 256 + invisible.index(b)) for b in range(256)]
    vocabulary = {letter: byte for byte, letter in enumerate(["\0", *letters[1:]])}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": "\0", "special": True} | flags],
        "pre_tokenizer": level | {"use_regex": True},
        "decoder": level | {"use_regex": True},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }


def _write(path: Path, content: str | Mapping[str, Any]) -> None:
    text = content if isinstance(content, str) else f"{json.dumps(content, indent=2)}\n"
    path.write_bytes(text.encode())
