"""What gradgate's HDF5 files share: a named format, a version, checksums and a model's sizes."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gradgate.files import atomic_write
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.families import restored_config, stored_config


class DamagedError(GradgateError):
    """A file is not as it was written."""


@dataclass(frozen=True)
class Format:
    """`noun` is what messages call such a file."""

    name: str
    version: int
    noun: str

    @contextmanager
    def created(self, path: Path) -> Iterator[h5py.File]:
        # HDF5 1.10's layout has checksums on its own structures. A chunk cache would put writes off
        # until a destructor, where a full disk crashes the process instead of raising.
        layout = {"libver": ("v110", "v110"), "rdcc_nbytes": 0}
        with atomic_write(path) as raw, h5py.File(raw, "w", **layout) as file:
            file.attrs.update(format=np.bytes_(self.name), format_version=self.version)
            yield file

    @contextmanager
    def opened(self, path: Path) -> Iterator[h5py.File]:
        """A file that this version can read and that makes HDF5 open no other file."""
        with self.blamed(path), path.open("rb") as raw, h5py.File(raw) as file:
            if "format" not in file.attrs or text_attribute(file, "format") != self.name:
                raise GradgateError(f"{path} is an HDF5 file, but not a gradgate {self.noun}.")
            if (version := int(file.attrs["format_version"])) > self.version:
                raise GradgateError(
                    f"{path} has format version {version}, but this gradgate reads only up to "
                    f"{self.version}; upgrade it."
                )
            if name := file.visititems_links(lambda name, link: _points_away(file, name, link)):
                raise GradgateError(
                    f"{path} is not self-contained: {name} is a link or keeps its data elsewhere."
                )
            yield file

    def is_named_in(self, path: Path) -> bool:
        """Whether the file can be opened, and says that it has this format."""
        with suppress(Exception), path.open("rb") as raw, h5py.File(raw) as file:
            return text_attribute(file, "format") == self.name
        return False

    @contextmanager
    def blamed(self, path: Path) -> Iterator[None]:
        """Turn whatever goes wrong while the file is read into one sentence."""
        try:
            yield
        except GradgateError:
            raise
        except MemoryError:
            raise GradgateError(f"There is not enough memory to read {path}.") from None
        except (FileNotFoundError, PermissionError) as error:
            raise GradgateError(f"Cannot read {path}: {error.strerror}.") from error
        except Exception as error:  # h5py has no exception type of its own
            message = f"{path} is truncated or damaged; use another {self.noun}."
            raise DamagedError(message) from error


def text_attribute(file: h5py.File, name: str) -> str:
    value = file.attrs[name]
    return value.decode() if isinstance(value, bytes) else str(value)


def write_arrays(group: h5py.Group, arrays: Mapping[str, Any]) -> None:
    for name, array in arrays.items():
        group.create_dataset(name, data=array, fletcher32=True)


def write_config(file: h5py.File, config: ModelConfig) -> None:
    architecture, sizes = stored_config(config)
    file.attrs.update(architecture=np.bytes_(architecture), config=np.bytes_(json.dumps(sizes)))


def read_config(file: h5py.File, path: Path) -> ModelConfig:
    architecture = text_attribute(file, "architecture")
    sizes = json.loads(text_attribute(file, "config"))
    if config := restored_config(architecture, sizes):
        return config
    name = sizes["family"] if architecture == "transformer" else architecture
    raise GradgateError(f"{path} holds a {name!r} model; upgrade gradgate.")


def _points_away(file: h5py.File, name: str, link: object) -> str | None:
    """`name` if following it could open another file. None lets h5py's visit go on."""
    if not isinstance(link, h5py.HardLink):
        return name
    item = file[name]
    return name if isinstance(item, h5py.Dataset) and (item.external or item.is_virtual) else None
