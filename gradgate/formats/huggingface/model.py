"""Reading a model as transformers saves it. Names, shapes and types are checked first."""

import re
import warnings
from collections.abc import Container, Mapping
from dataclasses import replace
from fnmatch import fnmatch
from typing import NamedTuple

import numpy as np

from gradgate.formats.huggingface.bitsandbytes import (
    StoredNf4,
    claims_nf4,
    quantization_settings,
    take_quantized,
)
from gradgate.formats.huggingface.fp8 import StoredFp8, take_fp8
from gradgate.formats.huggingface.hub import CONFIG, Folder
from gradgate.formats.huggingface.tokenizer_config import (
    GENERATION_CONFIG,
    JSON_TEMPLATE,
    LEARNT_FALLBACK,
    MORE_TEMPLATES,
    PROCESSOR_CONFIG,
    SPECIAL_TOKENS,
    TEMPLATE,
    TOKENIZER_CONFIG,
    model_file_key,
)
from gradgate.formats.safetensors_file import RawTensor, StoredTensor, read_header
from gradgate.formats.weights import LazyWeights, Reader, check_shapes
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.families import read_config, text_fields
from gradgate.oracle.spec.families.transformer import TransformerConfig
from gradgate.oracle.spec.families.wrappers import prefix_of, ties_a_missing_head
from gradgate.oracle.spec.parameters import parameter_table

TOKENIZER = "tokenizer.json"
WORLD_VOCABULARY = "rwkv_vocab_v20230424.txt"
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
# How images, video and sound are prepared for the towers.
PROCESSOR_FILES = (PROCESSOR_CONFIG, "preprocessor_config.json", "video_preprocessor_config.json")

_MODEL_FILES = (
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    JSON_TEMPLATE,
    *PROCESSOR_FILES,
    TEMPLATE,
    LEARNT_FALLBACK,
    TOKENIZER,
)
_PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")


class StoredModel(NamedTuple):
    """A folder's model. `dtype` is its embedding's, and the `carried` tensors are no part of it."""

    config: ModelConfig
    weights: LazyWeights
    dtype: str
    carried: Mapping[str, RawTensor]


def read_model(folder: Folder) -> StoredModel:
    fields = folder.fields(CONFIG)
    config, claimed = read_config(fields), claims_nf4(fields)
    # Older versions of transformers saved RoPE's frequencies, which all versions recompute.
    dense = {n: t for n, t in read_tensors(folder).items() if not n.endswith("rotary_emb.inv_freq")}
    quantized, in_fp8 = take_quantized(dense), take_fp8(dense, quantization_settings(fields))
    if claimed and not quantized:
        raise GradgateError(
            f"{folder.name} has a quantization_config but no 4-bit tensor; remove that key from "
            f"{CONFIG}."
        )
    if config.layers > (count := len(dense) + len(quantized) + len(in_fp8)):
        text_fields(fields).refuse("num_hidden_layers", f"there are only {count} tensors")
    config = replace(config, prefix=next(filter(None, map(prefix_of, dense)), config.prefix))
    others = {name: dense.pop(name).as_stored for name in list(dense) if config.is_carried(name)}
    packed: dict[str, StoredNf4 | StoredFp8] = {
        name: kind.pop(name)
        for kind in (quantized, in_fp8)
        for name in list(kind)
        if config.is_carried(name)
    }
    for tensor in dense.values():
        tensor.check_floats()
    config = _resolve_tied_head(config, dense, {*quantized, *in_fp8}, folder)
    config = _with_quantization(config, quantized, folder)

    table = parameter_table(config)
    shapes = {name: tensor.shape for name, tensor in (dense | quantized | in_fp8).items()}
    check_shapes(shapes, table, folder.name)
    readers: dict[str, Reader] = {name: tensor.floats for name, tensor in dense.items()}
    for name, matrix in quantized.items():  # a list of modules to skip often forgets the head
        readers[name] = matrix.read if table[name].quantized else matrix.decoded
    readers |= {name: matrix.decoded for name, matrix in in_fp8.items()}
    dtype = dense[config.embedding].float_type if config.embedding in dense else "bfloat16"
    others |= {name: matrix.as_dense(np.dtype(dtype)) for name, matrix in packed.items()}
    return StoredModel(config, LazyWeights(readers).only(table), dtype, others)


def read_model_files(folder: Folder) -> dict[str, str]:
    """Read the tokenizer, config and template files that the folder has, from name to text.

    RWKV's vocabulary file takes the place of a tokenizer.json.
    """
    files = [name for name in _MODEL_FILES if name in folder]
    files += [name for name in folder.names(MORE_TEMPLATES) if fnmatch(name, "*/[!.]*.jinja")]
    paths = {model_file_key(name): name for name in files}
    if vocabularies := [name for name in folder.names() if fnmatch(name, "rwkv_vocab*.txt")]:
        paths[TOKENIZER] = vocabularies[-1]
    return {key: folder.text(name) for key, name in paths.items()}


def holds_weights(folder: Folder) -> bool:
    return any(name in folder for name in (SINGLE, INDEX, *_PICKLED))


def read_tensors(folder: Folder) -> dict[str, StoredTensor]:
    """The tensors in the headers of all the model's shards, by name."""
    tensors: dict[str, StoredTensor] = {}
    for file in _weight_files(folder):
        shard, _ = read_header(folder.fetch(file))
        if twice := sorted(shard.keys() & tensors.keys()):
            raise GradgateError(
                f"{folder.name} holds {twice[0]} twice, in {tensors[twice[0]].path.name} and "
                f"{file}; download or copy it again."
            )
        tensors |= shard
    return tensors


def _weight_files(folder: Folder) -> list[str]:
    if SINGLE in folder:
        return [SINGLE]
    if INDEX not in folder:
        if holds_weights(folder):
            raise GradgateError(
                f"{folder.name} has only pickled weights ({_PICKLED[0]}), which can run code; "
                "convert them to safetensors, as transformers' save_pretrained does."
            )
        raise GradgateError(f"{folder.name} holds no weights: neither {SINGLE} nor {INDEX}.")
    index = folder.fields(INDEX)
    places = index.need("weight_map", dict)
    files = sorted({index.inner("weight_map").need(name, str) for name in places})
    for file in files:
        # By its spelling, not by where it leads: a snapshot in the Hub's cache is all links.
        if re.search(r"^[/\\]|[:\0]|(^|[/\\])\.\.($|[/\\])", file):
            raise GradgateError(f"{index.origin} names {file}, which is outside its folder.")
        if file not in folder:
            raise GradgateError(f"{folder.name} lacks the shard {file}; download or copy it.")
    return files


def _resolve_tied_head(
    config: TransformerConfig,
    tensors: dict[str, StoredTensor],
    quantized: Container[str],
    folder: Folder,
) -> TransformerConfig:
    """Keep one of a tied model's two matrices, or like transformers untie two that differ."""
    embedding, head = config.embedding, replace(config, tied=False).head
    if head not in tensors:
        may_tie = ties_a_missing_head(folder.fields(CONFIG)) and head not in quantized
        return replace(config, tied=config.tied or may_tie)
    if not config.tied:
        return config
    if embedding not in tensors or _equal(tensors[embedding], tensors[head]):
        tensors.setdefault(embedding, tensors.pop(head))
        return config
    warnings.warn(
        f"{folder.name} sets tie_word_embeddings, but its {head} differs from the embedding, so "
        "they stay untied.",
        stacklevel=2,
    )
    return replace(config, tied=False)


def _equal(first: StoredTensor, second: StoredTensor) -> bool:
    """Whether two tensors hold the same values, whatever their types, compared piece by piece."""
    if first.shape != second.shape:
        return False
    a, b = (np.array_split(tensor.floats().reshape(-1), 256) for tensor in (first, second))
    return all(np.array_equal(x.astype(float), y.astype(float)) for x, y in zip(a, b, strict=True))


def _with_quantization(
    config: TransformerConfig, quantized: dict[str, StoredNf4], folder: Folder
) -> TransformerConfig:
    if not quantized:
        return config
    kinds = {matrix.quantization for matrix in quantized.values()}
    if len(kinds) > 1:
        raise GradgateError(f"{folder.name} uses double quantisation for only some matrices.")
    unquantized = tuple(x.module for x in config.linears if x.weight not in quantized)
    return replace(config, quantize=kinds.pop(), unquantized=unquantized)
