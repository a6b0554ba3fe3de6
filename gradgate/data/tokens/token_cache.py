"""The cache of tokenised data on the disk.

An entry is one file: the tokens, notes in JSON, the tokens' count, and a CRC-32 of the key and all
that. It is read through an open descriptor, so another run may replace or delete it at any time.
"""

import fcntl
import json
import os
import shutil
import struct
import tempfile
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from gradgate.formats.long_array import LongArray
from gradgate.gpu.sources import cache_folder
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.progress_line import with_progress

VARIABLE = "GRADGATE_TOKEN_CACHE"
MOST_BYTES = 16 * 2**30
MOST_ENTRIES = 256
ALWAYS_KEPT = 4  # of the entries last used, however large

_COUNT, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")
_KEY = "[0-9a-f]" * 32  # nothing else in the folder is ever deleted
_REMEDY = f"set {VARIABLE} to a folder that can be written and has room"


class Entry(NamedTuple):
    tokens: LongArray
    notes: Mapping[str, Any]


def folder() -> Path:
    return Path(os.environ.get(VARIABLE) or cache_folder("tokens"))


def find_entry(key: str, dtype: np.dtype) -> Entry | None:
    """Open the key's entry, or return None if it is missing or damaged."""
    path = folder() / f"{key}.tokens"
    with suppress(OSError), path.open("rb") as file:
        raw, checksum = LongArray.in_file(file, np.uint8, path), zlib.crc32(key.encode())
        for block in with_progress(raw[: -_CHECKSUM.size].blocks(), "Checking the cache", raw.size):
            checksum = zlib.crc32(block.data, checksum)
        if raw[-_CHECKSUM.size :].read().tobytes() == _CHECKSUM.pack(checksum):
            with suppress(OSError):  # the cache may be another user's
                os.utime(path)
            return _entry(file, dtype, path)
        warnings.warn(f"The cached tokens in {path} are damaged, and made again.", stacklevel=2)
    return None


def write_entry(
    key: str, dtype: np.dtype, blocks: Iterable[Array], notes: Mapping[str, Any]
) -> Entry:
    """Write an entry, reading `notes` after the last block. An unusable cache only warns."""
    path = folder() / f"{key}.tokens"
    checksum, count = zlib.crc32(key.encode()), 0
    with _partial_file(path) as file:
        for block in blocks:
            checksum, count = zlib.crc32(block.data, checksum), count + block.size
            file.write(block.data)
        end = json.dumps(notes).encode() + _COUNT.pack(count)
        file.write(end + _CHECKSUM.pack(zlib.crc32(end, checksum)))
        file.flush()
        entry = _entry(file, dtype, path)
    _evict()
    return entry


def find_report(key: str) -> Path | None:
    """The path of a report that `write_report` wrote, if it is still there."""
    path = folder() / f"{key}.txt"
    with suppress(OSError):
        os.utime(path)
    return path if os.access(path, os.R_OK) else None


def write_report(key: str, text: IO[bytes]) -> Path:
    """Keep a text for the user to read: in the cache, or else among the temporary files."""
    text.seek(0)
    if os.access(folder(), os.W_OK) and folder().is_dir():
        with _partial_file(path := folder() / f"{key}.txt") as file:
            shutil.copyfileobj(text, file)
        return path
    with (
        _writing_in(tempfile.gettempdir()),
        tempfile.NamedTemporaryFile(suffix=".txt", delete=False) as file,
    ):
        shutil.copyfileobj(text, file)
    return Path(file.name)


@contextmanager
def scratch_file() -> Iterator[IO[bytes]]:
    """Open a temporary file, in the cache's folder if possible, since /tmp is often memory."""
    place = folder() if os.access(folder(), os.W_OK) and folder().is_dir() else None
    with _writing_in(place or tempfile.gettempdir()), tempfile.TemporaryFile(dir=place) as file:
        yield file


def _entry(file: IO[bytes], dtype: np.dtype, path: Path) -> Entry:
    raw = LongArray.in_file(file, np.uint8, path)[: -_CHECKSUM.size]
    (count,) = _COUNT.unpack(raw[-_COUNT.size :].read().tobytes())
    notes = json.loads(raw[count * dtype.itemsize : -_COUNT.size].read().tobytes())
    return Entry(LongArray.in_file(file, dtype, path)[:count], notes)


@contextmanager
def _partial_file(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that takes the name `path` once whole. Its lock keeps `_evict` off it."""
    _evict()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(".partial", f"{path.stem}.", path.parent)
    except OSError as error:
        reason = f"{path.parent} cannot be written ({error.strerror})"
        warnings.warn(f"The tokens are not kept, since {reason}; {_REMEDY}.", stacklevel=2)
        with scratch_file() as file:
            yield file
        return
    try:
        with _writing_in(path.parent), os.fdopen(descriptor, "w+b") as file:
            with suppress(OSError):  # some file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file
            with suppress(OSError):  # the cache was cleared meanwhile, and the tokens still serve
                Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)


@contextmanager
def _writing_in(place: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GradgateError(
            f"Cannot write the tokens in {place}: {error.strerror or error}; {_REMEDY}."
        ) from error


def _evict() -> None:
    """Delete what killed runs left, and the entries that were used longest ago."""
    entries, total = [], 0
    with suppress(OSError):
        for path in folder().glob(f"{_KEY}.*.partial"):
            with suppress(OSError), path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
        for path in [*folder().glob(f"{_KEY}.tokens"), *folder().glob(f"{_KEY}.txt")]:
            with suppress(OSError):
                entries.append((path.stat().st_mtime_ns, path.stat().st_size, path))
    for rank, (_, size, path) in enumerate(sorted(entries, reverse=True)):
        if rank < ALWAYS_KEPT or (rank < MOST_ENTRIES and total + size <= MOST_BYTES):
            total += size
        else:
            with suppress(OSError):
                path.unlink()
