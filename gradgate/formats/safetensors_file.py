"""Reading and writing safetensors files, one tensor at a time.

The library validates a file's structure. The bytes are then read directly, on several threads: its
memory map would count as this process's memory, and its `pread` back end is slower.

Its writer needs all tensors at once, and orders the metadata differently from run to run. The one
here holds a single tensor, and gives the same bytes each time.
"""

import json
import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from ml_dtypes import bfloat16
from safetensors import SafetensorError, safe_open

from gradgate.files import refuse_lfs_pointer, trying_to
from gradgate.formats.weights import finite
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.layers import Shape

_FLOATS: dict[str, Any] = {"BF16": bfloat16, "F16": "<f2", "F32": "<f4", "F64": "<f8"}
# One thread copies and checks a cached file far more slowly than a GPU takes it.
_READERS = min(os.cpu_count() or 1, 8)
_PIECE = 1 << 21  # elements


class RawTensor(NamedTuple):
    """A tensor as a file has it. `read` gives a contiguous array of its `nbytes`, of any type."""

    dtype: str  # the format's name for it
    shape: Shape
    nbytes: int
    read: Callable[[], Array]

    @classmethod
    def of(cls, shape: Shape, dtype: np.dtype[Any], read: Callable[[], Array]) -> "RawTensor":
        """One of floats."""
        (kind,) = (name for name, stored in _FLOATS.items() if stored == dtype)
        return cls(kind, shape, math.prod(shape) * dtype.itemsize, read)

    def in_memory(self) -> "RawTensor":
        """The same, which no longer needs its file."""
        data = self.read()
        return self._replace(read=lambda: data)


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's position in a file. `dtype` is the format's name for its type, such as BF16."""

    path: Path
    name: str
    dtype: str
    shape: Shape
    start: int
    nbytes: int

    @property
    def float_type(self) -> str:
        """NumPy's name for the stored type."""
        return np.dtype(_FLOATS[self.dtype]).name

    @property
    def as_stored(self) -> RawTensor:
        return RawTensor(self.dtype, self.shape, self.nbytes, self.raw)

    def check_floats(self) -> None:
        if self.dtype not in _FLOATS:
            message = (
                f"{self.name} in {self.path} is stored as {self.dtype}, but must be bfloat16, "
                "float16 or float32."
            )
            if self.dtype.startswith("F8"):
                message += " FP8 is read only as E4M3, under a quantization_config in config.json."
            raise GradgateError(message)

    def floats(self) -> Array:
        """Read the tensor in its stored type. NaN or infinity is an error."""
        self.check_floats()
        tensor = np.empty(self.shape, _FLOATS[self.dtype])
        flat = tensor.reshape(-1)

        def read(first: int) -> None:
            piece = flat[first : first + _PIECE]
            self._read_into(piece.view(np.uint8), first * flat.itemsize)
            finite(piece, self.name, self.path)

        with ThreadPoolExecutor(_READERS) as pool:
            list(pool.map(read, range(0, flat.size, _PIECE)))
        return tensor

    def raw(self) -> Array:
        """Read the tensor's bytes, as uint8 (nbytes,)."""
        data = np.empty(self.nbytes, np.uint8)
        self._read_into(data, 0)
        return data

    def _read_into(self, data: Array, offset: int) -> None:
        with trying_to(f"read {self.path}"), self.path.open("rb") as file:
            file.seek(self.start + offset)
            if file.readinto(data.data) < data.size:
                raise GradgateError(f"{self.path} was cut short while it was being read.")


def read_header(path: Path) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """The file's tensors by name, and its metadata."""
    refuse_lfs_pointer(path)
    with trying_to(f"read {path}"), path.open("rb") as file:
        try:
            safe_open(path, "numpy")
        except SafetensorError as error:
            raise GradgateError(
                f"{path} is truncated or damaged ({error}); download or copy it again."
            ) from None
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = file.tell()
    metadata = header.pop("__metadata__", None) or {}
    tensors = {}
    for name, entry in header.items():
        (start, end), shape = entry["data_offsets"], tuple(entry["shape"])
        tensors[name] = StoredTensor(path, name, entry["dtype"], shape, data + start, end - start)
    return tensors, metadata


def write_safetensors(
    file: BinaryIO, tensors: Mapping[str, RawTensor], metadata: Mapping[str, str] | None = None
) -> None:
    """Write a file, and read each tensor once. Wider types come first, so that all are aligned."""
    names = sorted(tensors, key=lambda name: -_itemsize(tensors[name]))
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    for name in names:
        dtype, shape, nbytes, _ = tensors[name]
        start, end = end, end + nbytes
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        file.write(tensors[name].read().reshape(-1).view(np.uint8).data)


def _itemsize(tensor: RawTensor) -> int:
    return tensor.nbytes // max(math.prod(tensor.shape), 1)
