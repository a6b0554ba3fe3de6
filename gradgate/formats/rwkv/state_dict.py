"""RWKV-LM's and RWKV-X's state dicts, which carry no configuration but their shapes."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path

from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.families.rwkv import RWKVX_CHUNK, RWKVX_TOP_K, RwkvConfig
from gradgate.oracle.spec.layers import HEAD_SIZE, STATE, LowRank, Shape
from gradgate.oracle.spec.parameters import parameter_table

# A name that gives each older architecture away. The newest is first, as it shares some.
_OLDER = {"time_maa_x": "RWKV-6", "time_faaaa": "RWKV-5", "time_first": "RWKV-4"}
_DEEP_EMBED = ".ffn.s_emb"


def infer_config(shapes: Mapping[str, Shape], path: Path) -> RwkvConfig:
    """Read every size from the shapes. No shape says how attention is sparse, so it is RWKV-X's."""
    if shapes and all(name.endswith(STATE) for name in shapes):
        raise GradgateError(f"{path} holds only a state; give it as the adapter of its model.")
    root = "rwkv." if any(name.startswith("rwkv.") for name in shapes) else ""
    for mark, version in _OLDER.items():
        if f"{root}blocks.0.att.{mark}" in shapes:
            raise GradgateError(f"{path} holds {version}; only RWKV-7 and RWKV-X are supported.")
    if any(_DEEP_EMBED in name for name in shapes):
        raise GradgateError(
            f"{path} holds RWKV with DeepEmbed, which gradgate does not compute; only plain RWKV-7 "
            "and RWKV-X are supported."
        )

    def matrix(name: str) -> Shape:
        if root + name not in shapes:
            raise GradgateError(f"{path} is not a whole RWKV-7 or RWKV-X: it lacks {root}{name}.")
        shape = shapes[root + name]
        if len(shape) != 2 or 0 in shape:
            raise GradgateError(f"{root}{name} in {path} has shape {shape}, not a matrix's.")
        return shape

    def count(prefix: str) -> int:
        found = (re.match(rf"{re.escape(prefix)}(\d+)\.", name) for name in shapes)
        return len({match[1] for match in found if match})

    vocab_size, width = matrix("emb.weight")
    if (head_size := matrix("blocks.0.att.r_k")[1]) != HEAD_SIZE:
        raise GradgateError(f"{path} has head size {head_size}; only {HEAD_SIZE} is supported.")
    blocks = count(f"{root}blocks.")
    w, a, g = (matrix(f"blocks.0.att.{c}1")[1] for c in "wag")
    v = matrix("blocks.1.att.v1")[1] if blocks > 1 else LowRank.for_width(width).v
    config = RwkvConfig(
        vocab_size=vocab_size,
        width=width,
        ffn_width=matrix("blocks.0.ffn.key.weight")[0],
        low_rank=LowRank(w, a, v, g),
        rwkv_blocks=blocks,
        attention_blocks=max(count("moba."), 1) if root else 0,
        chunk=RWKVX_CHUNK,
        top_k=RWKVX_TOP_K if root else 0,
    )
    if idle := blocks + config.attention_blocks - config.layer_count:
        warnings.warn(
            f"{path} has {blocks} RWKV blocks for {config.attention_blocks} attention blocks, so "
            f"as in RWKV-X the last {idle} will not run or be trained.",
            stacklevel=2,
        )
    return config


def check_weights(shapes: Mapping[str, Shape], config: ModelConfig, path: Path) -> None:
    """Every parameter is there, in its shape, and no tensor is a stranger."""
    table = parameter_table(config)
    for name, parameter in table.items():
        if name not in shapes:
            raise GradgateError(f"{path} lacks the tensor {name}.")
        if (shape := shapes[name]) != parameter.shape:
            raise GradgateError(
                f"{name} in {path} has shape {shape}, but the model needs {parameter.shape}."
            )

    known = table.keys() | config.spare_names()
    for name in shapes:
        if name not in known:
            raise GradgateError(f"{path} holds {name}, which is no part of RWKV-7 or RWKV-X.")
