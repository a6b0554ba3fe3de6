"""gradgate's own checkpoints: one HDF5 file each, specified in docs/formats.md."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gradgate.files import atomic_write, trying_to
from gradgate.formats.weights import LazyWeights, check_shapes, finite
from oracle.spec.arrays import Array
from oracle.spec.config import LowRank, ModelConfig, RwkvConfig
from oracle.spec.engine import OptimizerState
from oracle.spec.errors import GradgateError
from oracle.spec.nf4 import StoredWeights
from oracle.spec.parameters import trainable_table
from oracle.spec.transformer import Lora, Rope, TransformerConfig

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
FORMAT = "gradgate-checkpoint"
VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    """A model after `step` steps. The moments, twice its size, are read only on request.

    With an adapter, `weights` hold only that. The others stay with `base`, which `base_digest`
    recognises. Both are a `Source`'s, and a model that is trained whole stores neither.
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
    config, sizes = checkpoint.config, asdict(checkpoint.config)
    if isinstance(config, RwkvConfig):
        sizes["low_rank"] = config.low_rank._asdict()
    # HDF5 1.10's layout has checksums on its own structures. A chunk cache would put writes off
    # until a destructor, where a full disk crashes the process instead of raising.
    layout = {"libver": ("v110", "v110"), "rdcc_nbytes": 0}
    with atomic_write(path) as raw, h5py.File(raw, "w", **layout) as file:
        file.attrs.update(
            format=np.bytes_(FORMAT),
            format_version=VERSION,
            architecture=np.bytes_("rwkv" if isinstance(config, RwkvConfig) else "transformer"),
            config=np.bytes_(json.dumps(sizes)),
            settings=np.bytes_(json.dumps(checkpoint.settings)),
            step=checkpoint.step,
        )
        if checkpoint.base and isinstance(config, TransformerConfig) and not config.trains_base:
            base = {"location": checkpoint.base, "digest": checkpoint.base_digest}
            file.attrs["base"] = np.bytes_(json.dumps(base))
        _write_texts(file, {"tokenizer": checkpoint.tokenizer})
        _write_texts(file.create_group("companions"), checkpoint.companions)
        _write_arrays(file.create_group("weights", track_order=True), checkpoint.weights)
        _write_arrays(file.create_group("optimizer/m"), optimizer.m)
        _write_arrays(file.create_group("optimizer/v"), optimizer.v)
        file["optimizer"].attrs["updates"] = optimizer.updates


def read_checkpoint(path: Path) -> Checkpoint:
    """A whole transformer's tensors are read only when they are asked for."""
    with _opened(path) as file:
        config, group = _read_config(file, path), file["weights"]
        if (config.rwkv_blocks if isinstance(config, RwkvConfig) else config.layers) > len(group):
            raise ValueError("more blocks than tensors")
        base = json.loads(_text(file, "base")) if "base" in file.attrs else {}
        rwkv = isinstance(config, RwkvConfig)
        if isinstance(config, TransformerConfig) and config.trains_base == bool(base):
            raise ValueError("only frozen weights have a base, and they need one")
        return Checkpoint(
            config=config,
            weights=_read_floats(group) if rwkv else _transformer_weights(group, config, path),
            tokenizer=_read_text(file["tokenizer"]),
            step=int(file.attrs["step"]),
            settings=dict(json.loads(_text(file, "settings"))),
            companions={
                name: _read_text(text) for name, text in file.get("companions", {}).items()
            },
            base=str(base["location"]) if base else None,
            base_digest=base.get("digest"),
        )


def read_optimizer_state(path: Path) -> OptimizerState:
    with _opened(path) as file:
        group = file["optimizer"]
        updates = int(group.attrs["updates"])
        return OptimizerState(updates, _read_floats(group["m"]), _read_floats(group["v"]))


def _read_config(file: h5py.File, path: Path) -> ModelConfig:
    architecture, sizes = _text(file, "architecture"), json.loads(_text(file, "config"))
    if architecture == "rwkv":
        return RwkvConfig(**sizes | {"low_rank": LowRank(**sizes["low_rank"])})
    if architecture != "transformer":
        raise GradgateError(f"{path} holds a {architecture!r} model; upgrade gradgate.")
    if lora := sizes["lora"]:
        sizes["lora"] = Lora(**lora | {"targets": tuple(lora["targets"])})
    parts = {"rope": Rope(**sizes["rope"]), "unquantized": tuple(sizes["unquantized"])}
    return TransformerConfig(**sizes | parts)


def _transformer_weights(group: h5py.Group, config: ModelConfig, path: Path) -> StoredWeights:
    table = trainable_table(config)
    _check_floats(group)
    shapes = {name: dataset.shape for name, dataset in group.items()}
    check_shapes(shapes, {name: p.shape for name, p in table.items()}, path)
    return LazyWeights({name: partial(_read_weight, path, _version(path), name) for name in table})


def _read_weight(path: Path, version: tuple[int, ...], name: str) -> Array:
    """`_opened` has checked this `version` of the file, which takes too long to repeat."""
    with trying_to(f"read {path}"):
        if _version(path) != version:
            raise GradgateError(f"{path} was replaced while it was being read.")
    with _blamed(path), path.open("rb") as raw, h5py.File(raw) as file:
        return finite(file["weights"][name][...], name, path)


def _version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@contextmanager
def _opened(path: Path) -> Iterator[h5py.File]:
    """A checkpoint that this version can read and that makes HDF5 open no other file."""
    with _blamed(path), path.open("rb") as raw, h5py.File(raw) as file:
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


@contextmanager
def _blamed(path: Path) -> Iterator[None]:
    try:
        yield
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


def _write_arrays(group: h5py.Group, arrays: StoredWeights) -> None:
    for name, array in arrays.items():
        group.create_dataset(name, data=array, fletcher32=True)


def _write_texts(group: h5py.Group, texts: Mapping[str, str]) -> None:
    _write_arrays(group, {name: np.frombuffer(t.encode(), np.uint8) for name, t in texts.items()})


def _read_text(dataset: h5py.Dataset) -> str:
    return dataset[()].tobytes().decode()


def _check_floats(group: h5py.Group) -> None:
    for name, dataset in group.items():
        if dataset.dtype.kind != "f" or not dataset.id.get_storage_size():
            raise ValueError(f"{name} holds no floats")


def _read_floats(group: h5py.Group) -> dict[str, Array]:
    _check_floats(group)
    return {name: dataset[...] for name, dataset in group.items()}
