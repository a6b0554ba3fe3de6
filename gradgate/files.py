"""Opening files so that a failure is one sentence and a half-written file is never seen."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from oracle.spec.errors import GradgateError


@contextmanager
def trying_to(action: str) -> Iterator[None]:
    """Turn the operating system's refusal into "Cannot <action>: <reason>."."""
    try:
        yield
    except OSError as error:
        raise GradgateError(f"Cannot {action}: {error.strerror or error}.") from error


def refuse_lfs_pointer(path: Path) -> None:
    """A clone without Git LFS has a few lines of text in place of each large file."""
    with trying_to(f"read {path}"), path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise GradgateError(f"{path} is only a Git LFS pointer; fetch the file with git lfs pull.")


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
    """Put its list of names on the disk, where the file system can do that."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def partial_files(folder: Path) -> list[Path]:
    """Those that `atomic_write` is writing there, or was when it was killed."""
    found = folder.glob("*.partial")
    return sorted(path for path in found if re.search(r"\.\d+\.partial$", path.name))
