"""The state dicts that RWKV-LM and RWKV-X load, and the learnt states that RWKV's tools load."""

from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from gradgate.export.dtypes import FLOATS, rounded
from gradgate.export.merging import Merged
from gradgate.formats.huggingface.model import TOKENIZER
from gradgate.formats.record import Record
from gradgate.formats.rwkv.fla_config import FLA_CONFIG
from gradgate.formats.rwkv.pth_writer import write_pth
from gradgate.models import Source
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.families.rwkv import RwkvConfig
from gradgate.oracle.spec.layers import STATE


def write_rwkv(path: Path, source: Source, dtype: str) -> None:
    merged, idle = Merged(source), _idle(source, cast(RwkvConfig, source.config))
    shapes = merged.shapes | {name: tensor.shape for name, tensor in idle.items()}

    def read(name: str) -> Array:
        return rounded(idle[name] if name in idle else merged[name], dtype, name)

    write_pth(path, shapes, FLOATS[dtype], read, _record(source))


def write_state(path: Path, source: Source, dtype: str) -> None:
    """Write a learnt state in RWKV-PEFT's layout, which is ours: (head, value, key)."""
    merged = Merged(source)
    shapes = {name: shape for name, shape in merged.shapes.items() if name.endswith(STATE)}
    record = replace(_record(source), quantize=source.config.quantize)
    record = replace(record, base_digest=source.base_digest)
    write_pth(path, shapes, FLOATS[dtype], lambda name: rounded(merged[name], dtype, name), record)


def _record(source: Source) -> Record:
    texts = {name: text for name, text in source.model_files.items() if name != FLA_CONFIG}
    tokenizer = {TOKENIZER: source.tokenizer} if source.tokenizer else {}
    return Record(source.config.moba, texts=texts | tokenizer)


def _idle(source: Source, config: RwkvConfig) -> dict[str, Array]:
    """The tensors that never run, but that a strict `load_state_dict` asks for.

    RWKV-LM has a v0, v1 and v2 in block 0, and RWKV-X has none there.
    """
    C, rank, unused = config.width, config.low_rank.v, dict(source.idle)
    shapes = {"v0": (1, 1, C), "v1": (C, rank), "v2": (rank, C)}
    blend = {f"{config.prefix}blocks.0.att.{n}": np.zeros(shape) for n, shape in shapes.items()}
    if config.attention_blocks:
        return {name: tensor for name, tensor in unused.items() if name not in blend}
    return blend | unused
