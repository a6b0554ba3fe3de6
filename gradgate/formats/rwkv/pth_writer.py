"""`.pth` files as `torch.save` writes them, without PyTorch. `pth.py` describes the archive."""

import json
import math
import pickle
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from zipfile import ZipFile, ZipInfo

import numpy as np

from gradgate.formats.record import Record
from gradgate.formats.rwkv.pth import RECORD, STORAGES
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.layers import Shape

_ALIGNMENT = 64  # of each storage in the file, so that torch.load can map it
_PADDING = b"FB"  # the extra field with which PyTorch does that
_HEADER = 30 + 4 + 20  # an entry's fixed part, the padding's own header, and ZIP64's field


def write_pth(
    path: Path,
    shapes: Mapping[str, Shape],
    dtype: np.dtype[Any],
    read: Callable[[str], Array],
    record: Record,
) -> None:
    """Write a state dict. `read` is called once for each name, for a contiguous tensor."""
    (kind,) = (name for name, stored in STORAGES.items() if stored == dtype)
    with path.open("wb") as file, ZipFile(file, "w") as archive:

        def add(name: str, data: bytes | memoryview) -> None:
            entry = ZipInfo(f"archive/{name}")
            gap = -(file.tell() + _HEADER + len(entry.filename)) % _ALIGNMENT
            entry.extra = _PADDING + struct.pack("<H", gap) + bytes(gap)
            with archive.open(entry, "w", force_zip64=True) as member:
                member.write(data)

        add("data.pkl", _index(shapes, kind))
        add("byteorder", b"little")
        for key, name in enumerate(shapes):
            add(f"data/{key}", read(name).reshape(-1).view(np.uint8).data)
        add(RECORD, json.dumps(record.metadata).encode())
        add("version", b"3\n")


def _index(shapes: Mapping[str, Shape], kind: str) -> bytes:
    """Build data.pkl opcode by opcode, since Python's pickler would have to import torch."""
    items = []
    for key, (name, shape) in enumerate(shapes.items()):
        where = (_plain(str(key)), _plain("cpu"), _plain(math.prod(shape)))
        storage = _tuple(_plain("storage"), _name("torch", kind), *where) + pickle.BINPERSID
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        layout = (_plain(0), _tuple(*map(_plain, shape)), _tuple(*map(_plain, strides)))
        hooks = _name("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
        arguments = _tuple(storage, *layout, pickle.NEWFALSE, hooks)
        tensor = _name("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE
        items.append(_plain(name) + tensor + pickle.SETITEM)
    return b"".join([pickle.PROTO, b"\x02", pickle.EMPTY_DICT, *items, pickle.STOP])


def _plain(value: str | int) -> bytes:
    return pickle.dumps(value, protocol=2)[2:-1]  # without PROTO and STOP


def _name(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return b"".join([pickle.MARK, *items, pickle.TUPLE])
