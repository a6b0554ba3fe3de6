"""PyTorch's `.pth` files, read without PyTorch and without running anything in them.

A `.pth` is a zip archive. `data.pkl` describes each tensor as a view of a flat storage, and
`data/<key>` holds that storage's bytes. Unpickling yields only those descriptions; no array
exists until its description has been checked against the bytes.
"""

import math
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

import numpy as np
from ml_dtypes import bfloat16
from numpy.lib.stride_tricks import as_strided

from oracle.spec.arrays import Array
from oracle.spec.errors import GradgateError

ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"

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
    """Offsets and strides count elements."""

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
    """What is wrong with a file, worded to follow its name."""


class _TensorUnpickler(pickle.Unpickler):
    """Knows four kinds of name, and resolves none of them to the code that it names."""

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


def read_pth(path: Path) -> dict[str, Array]:
    """The tensors of a flat state dict, each its own array, widened to at least float32."""
    try:
        with ZipFile(path) as archive:
            return _read_tensors(archive)
    except _UnreadableError as problem:
        raise GradgateError(f"{path} {problem}.") from None
    except MemoryError:
        raise GradgateError(f"There is not enough memory to read {path}.") from None
    except Exception as error:  # a broken archive or pickle can raise nearly anything
        raise GradgateError(f"{path} is truncated or damaged; copy or save it again.") from error


def _read_tensors(archive: ZipFile) -> dict[str, Array]:
    names = archive.namelist()
    index = next((name for name in names if name.endswith("/data.pkl")), None)
    if index is None:
        raise _UnreadableError("is a zip archive, but not one that torch.save wrote")
    root = index.removesuffix("data.pkl")
    if f"{root}byteorder" in names and archive.read(f"{root}byteorder") != b"little":
        raise _UnreadableError("was saved on a big-endian machine, which is not supported")
    with archive.open(index) as file:
        views = _checked_views(_TensorUnpickler(file).load())

    sharers: dict[_Storage, list[str]] = {}
    for name, view in views.items():
        sharers.setdefault(view.storage, []).append(name)
    tensors: dict[str, Array] = {}
    for storage, sharing in sharers.items():
        flat = np.frombuffer(archive.read(f"{root}data/{storage.key}"), STORAGES[storage.kind])
        if flat.size != storage.size:
            raise _UnreadableError(f"is damaged: the storage of {sharing[0]} has the wrong size")
        tensors |= {name: _copy_out(views[name], flat) for name in sharing}
    return {name: tensors[name] for name in views}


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


def _copy_out(view: _View, flat: Array) -> Array:
    raw = flat[view.offset :].view(f"u{flat.itemsize}")  # as_strided does not know bfloat16
    strides = [step * flat.itemsize for step in view.strides]
    tensor = as_strided(raw, view.shape, strides).view(flat.dtype)
    return tensor.astype(np.promote_types(flat.dtype, np.float32), order="C")
