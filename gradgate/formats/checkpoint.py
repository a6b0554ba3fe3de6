"""gradgate's own checkpoints: one HDF5 file each, specified in docs/formats.md."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gradgate.files import atomic_write
from oracle.spec.arrays import Array, Weights
from oracle.spec.config import LowRank, RwkvConfig
from oracle.spec.engine import OptimizerState
from oracle.spec.errors import GradgateError

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
FORMAT = "gradgate-checkpoint"
VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    """A model after `step` steps. The moments, twice its size, are read only on request."""

    config: RwkvConfig
    weights: Weights
    tokenizer: str
    step: int
    settings: Mapping[str, Any]

    @property
    def seq_len(self) -> int | None:
        """The length of the rows that it was trained on, if its settings say."""
        value = self.settings.get("seq_len")
        return value if isinstance(value, int) and value > 0 else None


def write_checkpoint(path: Path, checkpoint: Checkpoint, optimizer: OptimizerState) -> None:
    config = asdict(checkpoint.config) | {"low_rank": checkpoint.config.low_rank._asdict()}
    # HDF5 1.10's layout has checksums on its own structures. A chunk cache would put writes off
    # until a destructor, where a full disk crashes the process instead of raising.
    layout = {"libver": ("v110", "v110"), "rdcc_nbytes": 0}
    with atomic_write(path) as raw, h5py.File(raw, "w", **layout) as file:
        file.attrs.update(
            format=np.bytes_(FORMAT),
            format_version=VERSION,
            architecture=np.bytes_("rwkv"),
            config=np.bytes_(json.dumps(config)),
            settings=np.bytes_(json.dumps(checkpoint.settings)),
            step=checkpoint.step,
        )
        _write_arrays(file, {"tokenizer": np.frombuffer(checkpoint.tokenizer.encode(), np.uint8)})
        _write_arrays(file.create_group("weights", track_order=True), checkpoint.weights)
        _write_arrays(file.create_group("optimizer/m"), optimizer.m)
        _write_arrays(file.create_group("optimizer/v"), optimizer.v)
        file["optimizer"].attrs["updates"] = optimizer.updates


def read_checkpoint(path: Path) -> Checkpoint:
    with _opened(path) as file:
        if (architecture := _text(file, "architecture")) != "rwkv":
            raise GradgateError(f"{path} holds a {architecture!r} model; upgrade gradgate.")
        sizes = json.loads(_text(file, "config"))
        config = RwkvConfig(**sizes | {"low_rank": LowRank(**sizes["low_rank"])})
        weights = _read_floats(file["weights"])
        if config.rwkv_blocks > len(weights):
            raise ValueError("more blocks than tensors")
        return Checkpoint(
            config=config,
            weights=weights,
            tokenizer=file["tokenizer"][()].tobytes().decode(),
            step=int(file.attrs["step"]),
            settings=dict(json.loads(_text(file, "settings"))),
        )


def read_optimizer_state(path: Path) -> OptimizerState:
    with _opened(path) as file:
        group = file["optimizer"]
        updates = int(group.attrs["updates"])
        return OptimizerState(updates, _read_floats(group["m"]), _read_floats(group["v"]))


@contextmanager
def _opened(path: Path) -> Iterator[h5py.File]:
    """A checkpoint that this version can read and that refers to nothing outside itself."""
    try:
        with path.open("rb") as raw, h5py.File(raw) as file:
            if "format" not in file.attrs or _text(file, "format") != FORMAT:
                raise GradgateError(f"{path} is an HDF5 file, but not a gradgate checkpoint.")
            if (version := int(file.attrs["format_version"])) > VERSION:
                raise GradgateError(
                    f"{path} has format version {version}, but this gradgate reads only up to "
                    f"{VERSION}; upgrade it."
                )
            if name := file.visititems_links(lambda name, link: _points_away(file, name, link)):
                raise GradgateError(
                    f"{path} is not self-contained: {name} is a link or keeps its data elsewhere."
                )
            yield file
    except GradgateError:
        raise
    except MemoryError:
        raise GradgateError(f"There is not enough memory to read {path}.") from None
    except Exception as error:  # h5py has no exception type of its own
        raise GradgateError(f"{path} is truncated or damaged; use another checkpoint.") from error


def _points_away(file: h5py.File, name: str, link: object) -> str | None:
    """`name` if following it could open another file. None lets h5py's visit go on."""
    if not isinstance(link, h5py.HardLink):
        return name
    item = file[name]
    return name if isinstance(item, h5py.Dataset) and (item.external or item.is_virtual) else None


def _text(file: h5py.File, attribute: str) -> str:
    value = file.attrs[attribute]
    return value.decode() if isinstance(value, bytes) else str(value)


def _write_arrays(group: h5py.Group, arrays: Weights) -> None:
    for name, array in arrays.items():
        group.create_dataset(name, data=array, fletcher32=True)


def _read_floats(group: h5py.Group) -> dict[str, Array]:
    for name, dataset in group.items():
        if dataset.dtype.kind != "f" or not dataset.id.get_storage_size():
            raise ValueError(f"{name} holds no floats")
    return {name: dataset[...] for name, dataset in group.items()}
