"""The disk cache of compiled kernels. If it cannot be written, they are compiled each time."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

Module = TypeVar("Module")


def load_or_build(
    cached: Path, build: Callable[[Path], object], load: Callable[[Path], Module], keep: bool
) -> Module:
    """Load `cached`, or build it. Its name must be a hash of all that decides its bytes."""
    if cached.exists():
        with contextlib.suppress(OSError, RuntimeError):  # a damaged one is built again
            return load(cached)
    with tempfile.TemporaryDirectory() as folder:
        build(built := Path(folder) / cached.name)
        if keep:
            _copy_atomically(built, cached)
        return load(built)


def _copy_atomically(built: Path, cached: Path) -> None:
    """Copy the whole file or nothing, whatever other processes do meanwhile."""
    with contextlib.suppress(OSError):
        cached.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cached.parent) as folder:
            partial = Path(shutil.copy(built, folder))
            with partial.open("rb+") as file:
                os.fsync(file)
            partial.replace(cached)
