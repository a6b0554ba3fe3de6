"""A run's folder: the names of its files, and its lock. docs/formats.md specifies it."""

import json
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, Self

from gradgate.files import atomic_write, partial_files, sync_folder, try_lock, trying_to
from gradgate.formats.huggingface.hub import ADAPTER_CONFIG, CONFIG, Folder
from gradgate.oracle.spec.errors import GradgateError

ADAPTER = "adapter"
BASE = "base.h5"
BEST = "best.h5"
CHECKS = "checks.json"
CURVE = "loss.png"
IDENTITY = "identity.json"
LOCK = ".lock"
METRICS = "metrics.jsonl"
RESOLVED = "run.toml"
TENSORBOARD = "tensorboard"
WANDB = "wandb"
_NAMES = (IDENTITY, METRICS, ADAPTER, RESOLVED, BASE, BEST, CHECKS, CURVE, TENSORBOARD)


def checkpoint_name(step: int) -> str:
    return f"step-{step:06}.h5"


def run_of(sources: Sequence[str]) -> Path | None:
    """The folder of the first source that is a run or lies in one."""
    paths = [Path(source).resolve() for source in sources if Path(source).exists()]
    folders = (folder for path in paths for folder in (path, path.parent))
    return next((f for f in folders if (f / IDENTITY).is_file() and (f / RESOLVED).is_file()), None)


def checkpoints_in(folder: Path) -> list[Path]:
    """The folder's checkpoints, oldest first."""
    found = (re.fullmatch(r"step-(\d+)\.h5", path.name) for path in folder.iterdir())
    return [folder / name for _, name in sorted((int(m[1]), m[0]) for m in found if m)]


def nearest_existing(path: Path) -> Path:
    """The path itself, or else the nearest folder above it that exists."""
    return next(folder for folder in (path, *path.parents) if _is_taken(folder))


@contextmanager
def dated_folder(parent: Path) -> Iterator[Path]:
    """Make a new folder, named by the time, for this process alone. If unused, it is removed."""
    name, had_parent = time.strftime("%Y%m%d-%H%M%S"), os.path.lexists(parent)
    with trying_to(f"make a folder for the run in {parent}"):
        for number in count(1):
            parent.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                (path := parent / (name if number == 1 else f"{name}-{number}")).mkdir()
                break
    try:
        yield path
    finally:
        with suppress(OSError):  # unless they are empty
            path.rmdir()
            if not had_parent:
                parent.rmdir()


class RunFolder:
    """The folder of one run, for one process. A new one is checked at once, and made by `claim`.

    With `resume`, it may hold a run already. It is then `continued`, and locked from the start.
    """

    def __init__(self, path: Path, resume: bool = False) -> None:
        self.path = path
        self.adapter_path = path / ADAPTER
        self.metrics_path = path / METRICS
        self.is_claimed = False
        self._lock: BinaryIO | None = None
        with self._using():
            self.continued = resume and _can_resume(path)
            if self.continued:
                self._take_lock()
            else:
                _check_free(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock:
            self._lock.close()

    def identity(self) -> dict[str, Any]:
        """Read the identity that `claim` last wrote."""
        return Folder(self.path).fields(IDENTITY).values

    def claim(self, identity: Mapping[str, Any], config: str) -> None:
        """Make and lock the folder, and write identity.json and run.toml. One run wins a race."""
        if not self.continued:
            with self._using():
                self.path.mkdir(parents=True, exist_ok=True)
                sync_folder(self.path.parent)
                self._take_lock()
                _check_free(self.path)
            self.clear_partial_files()
        # The identity comes first, since it is what marks the other files as a run's.
        texts = {IDENTITY: f"{json.dumps(identity, indent=1)}\n", RESOLVED: config}
        for name, text in texts.items():
            with atomic_write(self.path / name) as file:
                file.write(text.encode(errors="replace"))
        self.is_claimed = True

    def clear_partial_files(self) -> None:
        """Delete the run's half-written files, but not those of an export into the folder."""
        with self._using():
            own = [p for p in partial_files(self.path) if p.name.startswith(("step-", *_NAMES))]
            for path in own + partial_files(self.adapter_path):
                path.unlink(missing_ok=True)

    def _using(self) -> AbstractContextManager[None]:
        return trying_to(f"use {self.path} as the run's folder")

    def _take_lock(self) -> None:
        """Lock the folder until this process ends, however it does. No child inherits the lock."""
        lock = (self.path / LOCK).open("ab")
        if not try_lock(lock, f"{self.path} cannot be locked ({{}}); start no other run in it."):
            lock.close()
            raise GradgateError(f"Another process is training in {self.path}.")
        self._lock = lock


def _can_resume(path: Path) -> bool:
    return path.is_dir() and (_is_taken(path / IDENTITY) or bool(checkpoints_in(path)))


def _check_free(path: Path) -> None:
    nearest = nearest_existing(path)
    if not nearest.is_dir():
        raise NotADirectoryError("Not a directory")
    if nearest == path:
        if _can_resume(path):
            raise GradgateError(
                f"{path} already holds a run; add --resume to go on with it, or choose another "
                "--out."
            )
        described = (path / CONFIG).exists() or (path / ADAPTER_CONFIG).exists()
        if described and any(path.glob("*.safetensors")):
            raise GradgateError(f"{path} holds a model; choose another --out.")
        for name in _NAMES:
            if _is_taken(path / name):
                raise GradgateError(f"A run would overwrite {path / name}; choose another --out.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PermissionError("Permission denied")


def _is_taken(path: Path) -> bool:
    return path.exists() or path.is_symlink()
