"""gradgate's own checkpoints: one HDF5 file each, specified in docs/formats.md."""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, cast

import h5py
import numpy as np

from gradgate.files import stamp
from gradgate.formats.native.hdf5 import (
    DamagedError,
    Format,
    read_config,
    text_attribute,
    write_arrays,
    write_config,
)
from gradgate.formats.safetensors_file import RawTensor
from gradgate.formats.weights import LazyWeights, check_shapes, finite
from gradgate.oracle.spec.arrays import Array, Weights
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.nf4 import StoredWeights
from gradgate.oracle.spec.optimizers import AdamW, OptimizerState
from gradgate.oracle.spec.parameters import parameter_table, trainable_table

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
CHECKPOINT = Format("gradgate-checkpoint", version=2, noun="checkpoint")


@dataclass(frozen=True)
class Checkpoint:
    """A model after `step` steps, without its moments, which `read_trained` reads.

    With an adapter or a learnt state, `weights` hold only that. The others stay with the model at
    `base`, whose digest is `base_digest`. Other checkpoints store neither of those two, but the
    `carried` tensors of their model's files.
    """

    config: ModelConfig
    weights: StoredWeights
    tokenizer: str
    step: int
    settings: Mapping[str, Any]
    model_files: Mapping[str, str] = field(default_factory=dict)
    base: str | None = None
    base_digest: str | None = None
    carried: Mapping[str, RawTensor] = field(default_factory=dict)

    @property
    def seq_len(self) -> int | None:
        """The length of the rows that it was trained on, if its settings say."""
        value = self.settings.get("seq_len")
        return value if isinstance(value, int) and value > 0 else None


@dataclass(frozen=True)
class Progress:
    """What a resume needs. The learning rate and the batches follow from `step` and `identity`."""

    step: int
    identity: Mapping[str, Any] = field(default_factory=dict)
    held_out_loss: float | None = None


def write_checkpoint(
    path: Path, checkpoint: Checkpoint, optimizer: OptimizerState, progress: Progress | None = None
) -> None:
    """Write a checkpoint a tensor at a time. Without `progress`, no run can resume from it."""
    config = checkpoint.config
    with CHECKPOINT.created(path) as file:
        write_config(file, config)
        file.attrs.update(settings=np.bytes_(json.dumps(checkpoint.settings)), step=checkpoint.step)
        if checkpoint.base and not config.trains_base:
            base = {"location": checkpoint.base, "digest": checkpoint.base_digest}
            file.attrs["base"] = np.bytes_(json.dumps(base))
        if progress:
            file.attrs["identity"] = np.bytes_(json.dumps(progress.identity))
            if progress.held_out_loss is not None:
                file.attrs["held_out_loss"] = progress.held_out_loss
        _write_texts(file, {"tokenizer": checkpoint.tokenizer})
        _write_texts(file.create_group("companions"), dict(sorted(checkpoint.model_files.items())))
        write_arrays(file.create_group("weights", track_order=True), checkpoint.weights)
        if checkpoint.carried:
            _write_carried(file.create_group("carried"), checkpoint.carried)
        for name, moment in optimizer.moments.items():
            write_arrays(file.create_group(f"optimizer/{name}"), moment)
        file["optimizer"].attrs["updates"] = optimizer.updates


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint. Its tensors are read on request, but those of a recurrent model at once.

    A run may freeze some of those, and copy them into its own checkpoints long after this is gone.

    Here as wherever a file is `opened`, a ValueError reaches the user as "damaged".
    """
    with CHECKPOINT.opened(path) as file:
        config, group = read_config(file, path), file["weights"]
        if config.layer_count > 2 * len(group):  # each second layer has a trained tensor
            raise ValueError("more blocks than tensors")
        base = json.loads(text_attribute(file, "base")) if "base" in file.attrs else {}
        if config.trains_base == bool(base):
            raise ValueError("only frozen weights have a base, and they need one")
        at_once = config.is_recurrent and not base
        return Checkpoint(
            config=config,
            weights=_read_floats(group) if at_once else _trained_weights(group, config, path),
            tokenizer=_read_text(file["tokenizer"]),
            step=int(file.attrs["step"]),
            settings=dict(json.loads(text_attribute(file, "settings"))),
            model_files={
                name: _read_text(item) for name, item in file.get("companions", {}).items()
            },
            base=str(base["location"]) if base else None,
            base_digest=base.get("digest"),
            carried=_read_carried(file["carried"], path) if "carried" in file else {},
        )


def read_progress(path: Path) -> Progress:
    with CHECKPOINT.opened(path) as file:
        identity = json.loads(text_attribute(file, "identity")) if "identity" in file.attrs else {}
        loss = file.attrs.get("held_out_loss")
        loss = None if loss is None else float(loss)
        return Progress(int(file.attrs["step"]), dict(identity), loss)


def read_trained(path: Path) -> tuple[Weights, OptimizerState]:
    """The weights and the moments, each read only when it is asked for."""
    with CHECKPOINT.opened(path) as file:
        state = file["optimizer"]
        moments = {name: _lazily(state[name], path) for name in AdamW.moments}
        return _lazily(file["weights"], path), OptimizerState(int(state.attrs["updates"]), moments)


def newest_intact(paths: Sequence[Path], moments: bool = False) -> Path:
    """The last checkpoint whose checksums hold. The moments are checked only with `moments`."""
    if len(paths) == 1 and not moments:  # whoever reads it will find any damage
        return paths[0]
    for newer, path in enumerate(reversed(paths)):
        try:
            _read_through(path, moments)
        except DamagedError:
            continue
        for damaged in paths[len(paths) - newer :]:
            message = f"{damaged} is truncated or damaged, so {path.name} takes its place."
            warnings.warn(message, stacklevel=2)
        return path
    raise DamagedError(f"Every checkpoint in {paths[0].parent} is truncated or damaged.")


def _read_through(path: Path, moments: bool) -> None:
    """Read every dataset, so that HDF5 verifies its checksum."""

    def read(name: str, item: object) -> None:
        if isinstance(item, h5py.Dataset) and (moments or not name.startswith("optimizer/")):
            item[()]

    with CHECKPOINT.opened(path) as file:
        dict(file.attrs)
        file.visititems(read)


def _trained_weights(group: h5py.Group, config: ModelConfig, path: Path) -> StoredWeights:
    table = parameter_table(config) if config.trains_base else trainable_table(config)
    weights = _lazily(group, path)
    shapes = {name: dataset.shape for name, dataset in group.items()}
    check_shapes(shapes, table, path)
    return LazyWeights.joined(weights).only(table)


def _lazily(group: h5py.Group, path: Path) -> Weights:
    _check_floats(group)
    read = partial(_read_tensor, path, stamp(path), group.name)
    return cast(Weights, LazyWeights({name: partial(read, name) for name in group}))


def _read_tensor(path: Path, checked: tuple[int, int], group: str, name: str) -> Array:
    """Read one tensor, if the file still has the stamp with which it was `checked`."""
    if stamp(path) != checked:
        raise GradgateError(f"{path} was replaced while it was being read.")
    with CHECKPOINT.blamed(path), path.open("rb") as raw, h5py.File(raw) as file:
        tensor: Array = file[group][name][...]
        return finite(tensor, name, path) if tensor.dtype.kind == "f" else tensor


def _write_carried(group: h5py.Group, tensors: Mapping[str, RawTensor]) -> None:
    """Store their bytes by number, as another tool's name need not be one that HDF5 takes."""
    for number, (name, (dtype, shape, _, read)) in enumerate(tensors.items()):
        write_arrays(group, {str(number): read().reshape(-1).view(np.uint8)})
        group[str(number)].attrs["tensor"] = np.bytes_(json.dumps([name, dtype, shape]))


def _read_carried(group: h5py.Group, path: Path) -> dict[str, RawTensor]:
    read, tensors = partial(_read_tensor, path, stamp(path), group.name), {}
    for number in map(str, range(len(group))):
        name, dtype, shape = json.loads(text_attribute(group[number], "tensor"))
        tensors[name] = RawTensor(dtype, tuple(shape), group[number].nbytes, partial(read, number))
    return tensors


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
