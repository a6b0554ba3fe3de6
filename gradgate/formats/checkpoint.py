"""gradgate's own checkpoints: one HDF5 file each, specified in docs/formats.md."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gradgate.files import trying_to
from gradgate.formats.hdf5 import Format, read_config, text, write_arrays, write_config
from gradgate.formats.weights import LazyWeights, check_shapes, finite
from oracle.spec.arrays import Array
from oracle.spec.config import ModelConfig, RwkvConfig
from oracle.spec.engine import OptimizerState
from oracle.spec.errors import GradgateError
from oracle.spec.nf4 import StoredWeights
from oracle.spec.parameters import trainable_table

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
CHECKPOINT = Format("gradgate-checkpoint", version=1, noun="checkpoint")


@dataclass(frozen=True)
class Checkpoint:
    """A model after `step` steps. The moments, twice its size, are read only on request.

    With an adapter or a learnt state, `weights` hold only that. The others stay with `base`, which
    `base_digest` recognises. Both are a `Source`'s, and other checkpoints store neither.
    """

    config: ModelConfig
    weights: StoredWeights
    tokenizer: str
    step: int
    settings: Mapping[str, Any]
    companions: Mapping[str, str] = field(default_factory=dict)
    base: str | None = None
    base_digest: str | None = None

    @property
    def seq_len(self) -> int | None:
        """The length of the rows that it was trained on, if its settings say."""
        value = self.settings.get("seq_len")
        return value if isinstance(value, int) and value > 0 else None


def write_checkpoint(path: Path, checkpoint: Checkpoint, optimizer: OptimizerState) -> None:
    config = checkpoint.config
    with CHECKPOINT.created(path) as file:
        write_config(file, config)
        file.attrs.update(settings=np.bytes_(json.dumps(checkpoint.settings)), step=checkpoint.step)
        if checkpoint.base and not config.trains_base:
            base = {"location": checkpoint.base, "digest": checkpoint.base_digest}
            file.attrs["base"] = np.bytes_(json.dumps(base))
        _write_texts(file, {"tokenizer": checkpoint.tokenizer})
        _write_texts(file.create_group("companions"), checkpoint.companions)
        write_arrays(file.create_group("weights", track_order=True), checkpoint.weights)
        write_arrays(file.create_group("optimizer/m"), optimizer.m)
        write_arrays(file.create_group("optimizer/v"), optimizer.v)
        file["optimizer"].attrs["updates"] = optimizer.updates


def read_checkpoint(path: Path) -> Checkpoint:
    """A whole transformer's tensors are read only when they are asked for."""
    with CHECKPOINT.opened(path) as file:
        config, group = read_config(file, path), file["weights"]
        layers = config.rwkv_blocks if isinstance(config, RwkvConfig) else config.layers
        if layers > 2 * len(group):  # up to half of RWKV-X's may be idle
            raise ValueError("more blocks than tensors")
        base = json.loads(text(file, "base")) if "base" in file.attrs else {}
        if config.trains_base == bool(base):
            raise ValueError("only frozen weights have a base, and they need one")
        whole_rwkv = isinstance(config, RwkvConfig) and not base
        return Checkpoint(
            config=config,
            weights=_read_floats(group) if whole_rwkv else _trained_weights(group, config, path),
            tokenizer=_read_text(file["tokenizer"]),
            step=int(file.attrs["step"]),
            settings=dict(json.loads(text(file, "settings"))),
            companions={
                name: _read_text(item) for name, item in file.get("companions", {}).items()
            },
            base=str(base["location"]) if base else None,
            base_digest=base.get("digest"),
        )


def read_optimizer_state(path: Path) -> OptimizerState:
    with CHECKPOINT.opened(path) as file:
        group = file["optimizer"]
        updates = int(group.attrs["updates"])
        return OptimizerState(updates, _read_floats(group["m"]), _read_floats(group["v"]))


def _trained_weights(group: h5py.Group, config: ModelConfig, path: Path) -> StoredWeights:
    table = trainable_table(config)
    _check_floats(group)
    shapes = {name: dataset.shape for name, dataset in group.items()}
    check_shapes(shapes, {name: p.shape for name, p in table.items()}, path)
    return LazyWeights({name: partial(_read_weight, path, _version(path), name) for name in table})


def _read_weight(path: Path, version: tuple[int, ...], name: str) -> Array:
    """Opening has checked this `version` of the file, which takes too long to repeat."""
    with trying_to(f"read {path}"):
        if _version(path) != version:
            raise GradgateError(f"{path} was replaced while it was being read.")
    with CHECKPOINT.blamed(path), path.open("rb") as raw, h5py.File(raw) as file:
        return finite(file["weights"][name][...], name, path)


def _version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _write_texts(group: h5py.Group, texts: Mapping[str, str]) -> None:
    write_arrays(group, {name: np.frombuffer(t.encode(), np.uint8) for name, t in texts.items()})


def _read_text(dataset: h5py.Dataset) -> str:
    return dataset[()].tobytes().decode()


def _check_floats(group: h5py.Group) -> None:
    for name, dataset in group.items():
        if dataset.dtype.kind != "f" or not dataset.id.get_storage_size():
            raise ValueError(f"{name} holds no floats")


def _read_floats(group: h5py.Group) -> dict[str, Array]:
    _check_floats(group)
    return {name: dataset[...] for name, dataset in group.items()}
