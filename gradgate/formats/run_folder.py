"""A run's folder: `metrics.jsonl` and one `step-N.h5` for each save."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from gradgate.files import trying_to
from oracle.spec.errors import GradgateError

METRICS = "metrics.jsonl"


def checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first."""
    found = (re.fullmatch(r"step-(\d+)\.h5", path.name) for path in folder.iterdir())
    return [folder / name for _, name in sorted((int(m[1]), m[0]) for m in found if m)]


class RunFolder:
    """Where one run writes. Get one from `new_run_folder`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._claimed = False

    def checkpoint_path(self, step: int) -> Path:
        return self.path / f"step-{step:06}.h5"

    def append_metrics(self, metrics: Mapping[str, float]) -> None:
        """JSON has no NaN or infinity, so those become null."""
        line = json.dumps({k: v if math.isfinite(v) else None for k, v in metrics.items()})
        path = self.path / METRICS
        mode = "a" if self._claimed else "x"  # of two runs started together, only one goes on
        with trying_to(f"write {path}"), path.open(mode) as file:
            print(line, file=file)
        self._claimed = True


@contextmanager
def new_run_folder(path: Path) -> Iterator[RunFolder]:
    """Make the folder unless it holds a run. If nothing is written there, remove it again."""
    made: list[Path] = []
    try:
        with trying_to(f"use {path} as the run's folder"):
            made = [folder for folder in (path, *path.parents) if not folder.exists()]
            path.mkdir(parents=True, exist_ok=True)
            if (path / METRICS).exists() or checkpoints_in(path):
                raise GradgateError(f"{path} already holds a run; choose another --out.")
            if not os.access(path, os.W_OK | os.X_OK):
                raise PermissionError("Permission denied")
        yield RunFolder(path)
    finally:
        for folder in made:
            with suppress(OSError):  # rmdir refuses a folder that holds anything
                folder.rmdir()
