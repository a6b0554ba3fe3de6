"""PyTorch's `.pth` files, read without PyTorch and without running anything in them.

A `.pth` is a zip archive. `data.pkl` describes each tensor as a view of a flat storage, and
`data/<key>` holds that storage's bytes. Unpickling yields only those descriptions; no array
exists until its description has been checked against the bytes. gradgate's own files have one
more member, their `Record`, which PyTorch passes over.
"""

import json
import math
import pickle
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

import numpy as np
from ml_dtypes import bfloat16
from numpy.lib.stride_tricks import as_strided

from gradgate.formats.record import Record
from gradgate.formats.weights import LazyWeights, finite
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.layers import Shape

ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"
RECORD = "gradgate.json"
_LARGEST_RECORD = 1 << 28  # bytes

STORAGES: dict[str, np.dtype[Any]] = {
    "BFloat16Storage": np.dtype(bfloat16),
    "HalfStorage": np.dtype(np.float16),
    "FloatStorage": np.dtype(np.float32),
    "DoubleStorage": np.dtype(np.float64),
}


class _Storage(NamedTuple):
    kind: str
    key: str
    size: int


class _View(NamedTuple):
    """A tensor as a view of a storage. Offsets and strides count elements."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def fits(self) -> bool:
        numbers = (self.offset, *self.shape, *self.strides)
        if not all(isinstance(n, int) and n >= 0 for n in numbers):
            return False
        size = math.prod(self.shape)
        reach = sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        return size == 0 or max(size, self.offset + reach + 1) <= self.storage.size


class _UnreadableError(Exception):
    """An error in a `.pth`, worded to follow the file's name."""


class _TensorUnpickler(pickle.Unpickler):
    """An unpickler that allows only a state dict's four globals, and imports nothing."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: _View(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name.endswith("Storage"):
                return name
        raise _UnreadableError(f"is not a plain state dict: loading it would run {module}.{name}")

    def persistent_load(self, pid: Any) -> _Storage:
        _, kind, key, _device, size = pid
        return _Storage(kind, key, size)


@dataclass(frozen=True)
class StateDict:
    """A `.pth` file's content. Each weight is read on request, as at least float32."""

    weights: LazyWeights
    shapes: dict[str, Shape]
    dtypes: dict[str, str]  # as stored, such as "bfloat16"
    record: Record


def read_pth(path: Path) -> StateDict:
    """Open and check a `.pth`. It stays open, so the file may be moved or replaced meanwhile."""
    with _blamed(path):
        archive = ZipFile(path)
        root, views = _read_index(archive)
        record = _read_record(archive, root + RECORD)

    def flat(name: str) -> Array:
        storage = views[name].storage
        values = np.frombuffer(archive.read(f"{root}data/{storage.key}"), STORAGES[storage.kind])
        if values.size != storage.size:
            raise _UnreadableError(f"is damaged: the storage of {name} has the wrong size")
        return values

    # Tensors may be views of a few huge storages, which would take too long to read for each.
    users = Counter(view.storage for view in views.values())
    kept: dict[_Storage, Array] = {}

    def stored(name: str) -> Array:
        view = views[name]
        values = kept[view.storage] if view.storage in kept else flat(name)
        if users[view.storage] > 1:
            kept[view.storage] = values
        return _strided(view, values)

    def read(name: str) -> Array:
        with _blamed(path):
            tensor = stored(name)
            return tensor.astype(np.promote_types(tensor.dtype, np.float32), order="C")

    with _blamed(path):
        for name in views:
            finite(np.ascontiguousarray(stored(name)), name, path)
    return StateDict(
        LazyWeights({name: partial(read, name) for name in views}),
        {name: view.shape for name, view in views.items()},
        {name: STORAGES[view.storage.kind].name for name, view in views.items()},
        record,
    )


@contextmanager
def _blamed(path: Path) -> Iterator[None]:
    try:
        yield
    except GradgateError:
        raise
    except _UnreadableError as problem:
        raise GradgateError(f"{path} {problem}.") from None
    except MemoryError:
        raise GradgateError(f"There is not enough memory to read {path}.") from None
    except Exception as error:  # a broken archive or pickle can raise nearly anything
        raise GradgateError(f"{path} is truncated or damaged; copy or save it again.") from error


def _read_index(archive: ZipFile) -> tuple[str, dict[str, _View]]:
    """The folder within the archive, and the tensors' descriptions."""
    names = archive.namelist()
    index = next((name for name in names if name.endswith("/data.pkl")), None)
    if index is None:
        raise _UnreadableError("is a zip archive, but not one that torch.save wrote")
    root = index.removesuffix("data.pkl")
    if not any(member.CRC for member in archive.infolist()):  # torch.save can leave them all out
        for member in archive.infolist():
            del member.CRC  # zipfile then checks none
    if f"{root}byteorder" in names and archive.read(f"{root}byteorder") != b"little":
        raise _UnreadableError("was saved on a big-endian machine, which is not supported")
    with archive.open(index) as file:
        return root, _checked_views(_TensorUnpickler(file).load())


def _read_record(archive: ZipFile, name: str) -> Record:
    if name not in archive.namelist():
        return Record()
    with archive.open(name) as file:
        metadata = json.loads(file.read(_LARGEST_RECORD))
    return Record.parse({key: str(value) for key, value in metadata.items()})


def _checked_views(state: object) -> dict[str, _View]:
    if not isinstance(state, dict):
        raise _UnreadableError("is not a state dict: it does not map names to tensors")
    for name, view in state.items():
        if not (isinstance(name, str) and isinstance(view, _View)):
            raise _UnreadableError(f"is not a flat state dict: {name!r} does not name a tensor")
        if view.storage.kind not in STORAGES:
            raise _UnreadableError(f"stores {name} in a {view.storage.kind}, not as floats")
        if not view.fits():
            raise _UnreadableError(f"is damaged: {name} does not fit in its storage")
    return state


def _strided(view: _View, flat: Array) -> Array:
    raw = flat[view.offset :].view(f"u{flat.itemsize}")  # as_strided does not know bfloat16
    strides = [step * flat.itemsize for step in view.strides]
    return as_strided(raw, view.shape, strides).view(flat.dtype)
