"""A folder that transformers loads: config, safetensors, tokenizer, template and stop tokens."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

from gradgate.export.dtypes import FLOATS, rounded
from gradgate.export.merging import Merged
from gradgate.export.text_files import as_json, text_files, token_ids
from gradgate.export.text_side import TextSide
from gradgate.formats.huggingface.hub import CONFIG
from gradgate.formats.huggingface.model import INDEX, SINGLE
from gradgate.formats.huggingface.tokenizer_config import model_file_fields
from gradgate.formats.safetensors_file import RawTensor, write_safetensors
from gradgate.inference import context_length
from gradgate.models import Source
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.families.transformer import TransformerConfig
from gradgate.oracle.spec.families.wrappers import TEXT_CONFIG, TIED
from gradgate.oracle.spec.layers import DeltaNet, Shape

SHARD_BYTES = 5 * 10**9


def write_folder(folder: Path, source: Source, text: TextSide | None, dtype: str) -> None:
    files = {CONFIG: as_json(_config(source, text, dtype)), **text_files(source, text)}
    for name, content in files.items():
        (folder / name).write_bytes(content.encode())
    merged = Merged(source)
    tensors = rounded_tensors(merged.shapes, merged.__getitem__, dtype)
    # Qwen3.5's files keep these in float32, whatever the type of the rest.
    deltas = source.config.mixers(DeltaNet)
    precise = {name: merged.shapes[name] for x in deltas for name in (x.decay[0], *x.norm.shapes)}
    tensors |= rounded_tensors(precise, merged.__getitem__, "float32")
    write_weights(folder, {**tensors, **source.carried})


def rounded_tensors(
    shapes: Mapping[str, Shape], read: Callable[[str], Array], dtype: str
) -> dict[str, RawTensor]:
    """Tensors that are read, and rounded to this type, when they are written."""

    def tensor(name: str, shape: Shape) -> RawTensor:
        return RawTensor.of(shape, FLOATS[dtype], lambda: rounded(read(name), dtype, name))

    return {name: tensor(name, shape) for name, shape in shapes.items()}


def write_weights(folder: Path, tensors: Mapping[str, RawTensor]) -> None:
    """Write the safetensors shards. A tensor that is larger than a shard gets its own."""
    shards: list[dict[str, RawTensor]] = []
    room = 0
    for name, tensor in tensors.items():
        if tensor.nbytes > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = tensor
        room -= tensor.nbytes

    places: dict[str, str] = {}
    is_sharded = len(shards) > 1
    for number, content in enumerate(shards, 1):
        shard = f"model-{number:05}-of-{len(shards):05}.safetensors" if is_sharded else SINGLE
        with (folder / shard).open("wb") as file:
            write_safetensors(file, content)
        places |= dict.fromkeys(content, shard)
    if is_sharded:
        total = sum(tensor.nbytes for tensor in tensors.values())
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / INDEX).write_text(as_json(index))


def _config(source: Source, text: TextSide | None, dtype: str) -> dict[str, Any]:
    """The values of config.json. The base's own stay, since other tools may need them."""
    config = cast(TransformerConfig, source.config)  # as no other family takes this format
    values = model_file_fields(source.model_files, CONFIG).values
    if not values:
        values = config.config_json(context_length(source))
        values |= {"bos_token_id": None, "eos_token_id": None}
    values |= token_ids(text) if text else {}
    if isinstance(inner := values.get(TEXT_CONFIG), dict):
        values[TEXT_CONFIG] = _as_exported(inner, config, dtype)
    return _as_exported(values, config, dtype)


def _as_exported(values: dict[str, Any], config: TransformerConfig, dtype: str) -> dict[str, Any]:
    values.pop("quantization_config", None)
    for rope in map(values.get, ("rope_scaling", "rope_parameters")):
        if isinstance(rope, dict) and "attention_factor" not in rope:
            rope.pop("attn_factor", None)  # which gradgate ignored, but older vLLM would apply
    # transformers reads the first since 4.56, and many other tools still read the second.
    return values | {"dtype": dtype, "torch_dtype": dtype, TIED: config.tied}
