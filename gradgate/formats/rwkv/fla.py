"""RWKV-7 in the layout of flash-linear-attention (fla): a Hugging Face folder.

It holds the tensors of a `.pth` under other names. They are read as RWKV-LM's, so a model has the
same digest and takes the same adapters and states in either layout.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from gradgate.formats.huggingface.hub import CONFIG, Folder
from gradgate.formats.huggingface.model import read_tensors
from gradgate.formats.rwkv.fla_config import read_fla_config
from gradgate.formats.safetensors_file import StoredTensor
from gradgate.formats.weights import LazyWeights, check_shapes
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.families.rwkv import RwkvConfig
from gradgate.oracle.spec.layers import Shape
from gradgate.oracle.spec.parameters import Parameter, parameter_table

# Patterns in RWKV-LM's names with their replacements, applied in this order.
_RENAMED = {
    r"^emb\.": "model.embeddings.",
    r"^ln_out\.": "model.norm.",
    r"^head\.": "lm_head.",
    r"^blocks\.": "model.layers.",
    r"\.ln0\.": ".pre_norm.",
    r"\.ln1\.": ".attn_norm.",
    r"\.ln2\.": ".ffn_norm.",
    r"\.att\.": ".attn.",
    r"\.ln_x\.": ".g_norm.",
    r"attn\.(?=receptance|key|value|output)(\w)\w+": r"attn.\1_proj",
    r"\.([wav])0$": r".\1_lora.lora.2.bias",
    r"\.([wavg])1$": r".\1_lora.lora.0.weight",
    r"\.([wavg])2$": r".\1_lora.lora.2.weight",
}
_SHIFT = re.compile(r"(.*\.attn\.x_)([rwkvag])")
_FUSED_ORDER = "rwkvag"  # of the rows of `x_x`, which held all six shifts until April 2025


class FlaTensor(NamedTuple):
    """Where and how fla stores one of RWKV-LM's parameters."""

    name: str
    shape: Shape
    is_transposed: bool

    def from_rwkv(self, tensor: Array) -> Array:
        return tensor.T if self.is_transposed else tensor.reshape(self.shape)


def fla_tensors(config: RwkvConfig) -> dict[str, FlaTensor]:
    """fla's tensors for a model without an adapter or a state, by RWKV-LM's names."""
    return {name: _in_fla(name, p.shape) for name, p in parameter_table(config).items()}


def read_fla_model(folder: Folder) -> tuple[RwkvConfig, LazyWeights, str]:
    """Read a model's config, its lazy weights, and the type in which its embedding is stored."""
    fields = folder.fields(CONFIG)
    config, stored = read_fla_config(fields), read_tensors(folder)
    if config.rwkv_blocks > len(stored):
        fields.refuse("num_hidden_layers", f"there are only {len(stored)} tensors")
    for tensor in stored.values():
        tensor.check_floats()

    layout, wanted, readers = fla_tensors(config), {}, {}
    for name, parameter in parameter_table(config).items():
        place, read = _located(layout[name], stored, config.width)
        wanted[place.name] = place
        readers[name] = partial(_as_rwkv, read, layout[name].is_transposed, parameter.shape)
    check_shapes({name: tensor.shape for name, tensor in stored.items()}, wanted, folder.name)
    return config, LazyWeights(readers), stored[layout[config.embedding].name].float_type


def _in_fla(name: str, shape: Shape) -> FlaTensor:
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    if len(shape) == 3 and not _SHIFT.fullmatch(name):
        return FlaTensor(name, shape[2:], is_transposed=False)
    is_low_rank = "_lora." in name
    return FlaTensor(name, shape[::-1] if is_low_rank else shape, is_low_rank)


def _located(
    tensor: FlaTensor, stored: dict[str, StoredTensor], width: int
) -> tuple[Parameter, Callable[[], Array]]:
    """The stored tensor that must hold this one, which may be `x_x`, and a reader of its values."""
    if (shift := _SHIFT.fullmatch(tensor.name)) and (fused := f"{shift[1]}x") in stored:
        row = _FUSED_ORDER.index(shift[2])
        return Parameter(fused, (len(_FUSED_ORDER), width)), lambda: stored[fused].floats()[row]
    return Parameter(tensor.name, tensor.shape), lambda: stored[tensor.name].floats()


def _as_rwkv(read: Callable[[], Array], is_transposed: bool, shape: Shape) -> Array:
    return np.ascontiguousarray(read().T) if is_transposed else read().reshape(shape)
