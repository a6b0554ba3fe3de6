"""Keeps compiled kernels on disk between runs. Without that cache it is only slower."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

Module = TypeVar("Module")


def load_or_build(
    kept: Path, build: Callable[[Path], object], load: Callable[[Path], Module], keep: bool
) -> Module:
    """The name of `kept` must follow from all that decides its bytes."""
    if kept.exists():
        with contextlib.suppress(OSError, RuntimeError):  # a damaged one is built again
            return load(kept)
    with tempfile.TemporaryDirectory() as folder:
        build(built := Path(folder) / kept.name)
        if keep:
            _copy_whole(built, kept)
        return load(built)


def _copy_whole(built: Path, kept: Path) -> None:
    """Or not at all, whatever other processes do meanwhile."""
    with contextlib.suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=kept.parent) as folder:
            partial = Path(shutil.copy(built, folder))
            with partial.open("rb+") as file:
                os.fsync(file)
            partial.replace(kept)
