"""RWKV-7 as a Hugging Face folder, which transformers loads through flash-linear-attention."""

from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from gradgate.export.hugging_face import rounded_tensors, write_weights
from gradgate.export.merging import Merged
from gradgate.export.text_files import as_json, text_files, token_ids
from gradgate.export.text_side import TextSide
from gradgate.formats.huggingface.hub import CONFIG
from gradgate.formats.huggingface.tokenizer_config import model_file_fields
from gradgate.formats.rwkv.fla import fla_tensors
from gradgate.formats.rwkv.fla_config import FLA_CONFIG, fla_config_json
from gradgate.models import Source
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.families.rwkv import RwkvConfig

# With trust_remote_code, transformers finds fla's classes through a module in the folder.
_MODULE = "modeling_rwkv7"
_CLASSES = {
    "AutoConfig": "RWKV7Config",
    "AutoModel": "RWKV7Model",
    "AutoModelForCausalLM": "RWKV7ForCausalLM",
}


def write_fla_folder(folder: Path, source: Source, text: TextSide | None, dtype: str) -> None:
    config = replace(cast(RwkvConfig, source.config), lora=None)
    files = text_files(source, text) | {
        CONFIG: as_json(_config(config, source, text, dtype)),
        f"{_MODULE}.py": f"from fla.models.rwkv7 import {', '.join(_CLASSES.values())}\n",
    }
    for name, content in files.items():
        (folder / name).write_bytes(content.encode())

    merged, layout = Merged(source), fla_tensors(config)
    ours = {tensor.name: name for name, tensor in layout.items()}

    def read(name: str) -> Array:
        return layout[ours[name]].from_rwkv(merged[ours[name]])

    write_weights(folder, rounded_tensors({x.name: x.shape for x in layout.values()}, read, dtype))


def _config(
    config: RwkvConfig, source: Source, text: TextSide | None, dtype: str
) -> dict[str, Any]:
    """The values of config.json. The base's other keys stay, since other tools may need them."""
    values = model_file_fields(source.model_files, FLA_CONFIG).values | fla_config_json(config)
    if text or FLA_CONFIG not in source.model_files:  # or fla would take the tokens 1 and 2
        values |= {"bos_token_id": None, "eos_token_id": None} | (token_ids(text) if text else {})
    code = {auto: f"{_MODULE}.{name}" for auto, name in _CLASSES.items()}
    return values | {"auto_map": code, "dtype": dtype, "torch_dtype": dtype}
