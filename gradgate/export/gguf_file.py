"""One GGUF file for llama.cpp."""

import math
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from gradgate.export.dtypes import rounded, too_large
from gradgate.export.gguf_layout import Layout, Tensor
from gradgate.export.gguf_ollama import ollama_keys
from gradgate.export.gguf_rwkv import rwkv7_layout
from gradgate.export.gguf_transformer import transformer_layout
from gradgate.export.gguf_vocabulary import vocabulary_keys
from gradgate.export.merging import Merged
from gradgate.export.text_side import TextSide
from gradgate.inference import context_length
from gradgate.models import Source
from gradgate.oracle.spec.arrays import Array

# For each --dtype: the type of its tensors, and of a file that is mostly made of them.
_TYPES = {
    "float32": (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    "float16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bfloat16": (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "q8_0": (gguf.GGMLQuantizationType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
_LAYOUTS: dict[str, Callable[..., Layout]] = {"rwkv7": rwkv7_layout}
_Q8_BLOCK = 32  # weights of a row that share a float16 scale
_Q8_LARGEST = 127 * float(np.finfo(np.float16).max)
_Q8_ROWS = 1024  # quantised at a time


def write_gguf(path: Path, source: Source, text: TextSide, dtype: str) -> None:
    config, merged = source.config, Merged(source)
    lay_out = _LAYOUTS.get(config.gguf_architecture, transformer_layout)
    layout = lay_out(config, merged, context_length(source))

    writer = gguf.GGUFWriter(path, layout.architecture)
    writer.add_name(path.stem.encode(errors="replace").decode())
    writer.add_file_type(_TYPES[dtype][1])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    keys = {f"{layout.architecture}.{key}": value for key, value in layout.sizes.items()}
    keys |= vocabulary_keys(text, config.vocab_size) | ollama_keys(config, text)
    for key, value in keys.items():
        writer.add_key_value(key, value, _value_type(value))
    if text.templates:
        writer.add_chat_template(text.listed_templates)

    for name, tensor in layout.tensors.items():
        kind = _TYPES[_dtype_of(tensor, dtype)][0]
        in_bytes = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
        writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), kind)
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in layout.tensors.items():
            writer.write_tensor_data(_encoded(tensor, _dtype_of(tensor, dtype), name))


def _value_type(value: Any) -> Any:
    return gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)


def _dtype_of(tensor: Tensor, dtype: str) -> str:
    if not tensor.large:
        return "float32"
    return "float16" if dtype == "q8_0" and tensor.shape[1] % _Q8_BLOCK else dtype


def _encoded(tensor: Tensor, dtype: str, name: str) -> Array:
    values = tensor.read().reshape(tensor.shape)
    if dtype != "q8_0":
        return rounded(values, dtype, name).view(np.uint8)
    kind = _TYPES[dtype][0]
    encoded = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    for start in range(0, len(values), _Q8_ROWS):
        rows = rounded(values[start : start + _Q8_ROWS], "float32", name)
        if np.abs(rows).max() > _Q8_LARGEST:
            raise too_large(rows, dtype, name)
        encoded[start : start + _Q8_ROWS] = gguf.quantize(rows, kind)
    return encoded
