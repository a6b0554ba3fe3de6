"""File helpers: one-sentence errors for failed I/O, and atomic writes."""

import errno
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from gradgate.oracle.spec.errors import GradgateError

# A clone without Git LFS has a few lines of text in place of each large file.
LFS_MAGIC = b"version https://git-lfs"
LFS_POINTER = "only a Git LFS pointer; fetch the file with git lfs pull"


@contextmanager
def trying_to(action: str) -> Iterator[None]:
    """Turn the operating system's refusal into "Cannot <action>: <reason>."."""
    try:
        yield
    except OSError as error:
        raise GradgateError(f"Cannot {action}: {error.strerror or error}.") from error


def first_bytes(path: Path) -> bytes:
    """Read enough of a file to tell its format. A Git LFS pointer is refused."""
    with trying_to(f"read {path}"), path.open("rb") as file:
        start = file.read(32)
    if start.startswith(LFS_MAGIC):
        raise GradgateError(f"{path} is {LFS_POINTER}.")
    return start


def refuse_lfs_pointer(path: Path) -> None:
    first_bytes(path)


def stamp(path: Path) -> tuple[int, int]:
    """The file's size and modification time, to tell later whether it has changed."""
    with trying_to(f"read {path}"):
        status = path.stat()
    return status.st_size, status.st_mtime_ns


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the name `path` only once all of it is on the disk."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")  # writers may race
    with trying_to(f"write {path}"):
        try:
            with partial.open("w+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
            sync_folder(path.parent)
        finally:
            partial.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """Flush the folder's entries to the disk, where the file system can do that."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def try_lock(file: BinaryIO, warning: str) -> bool:
    """Lock a file until it is closed -> False if another process has. No child inherits the lock.

    Where nothing can be locked, this gives the `warning`, with the reason in place of its "{}".
    """
    import fcntl

    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        warnings.warn(str(error.strerror).join(warning.rsplit("{}", 1)), stacklevel=3)
    return True


def partial_files(folder: Path) -> list[Path]:
    """The temporary files of `atomic_write` in the folder, still in use or left by a kill."""
    found = folder.glob("*.partial")
    return sorted(path for path in found if re.search(r"\.\d+\.partial$", path.name))
