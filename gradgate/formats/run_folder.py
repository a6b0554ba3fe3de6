"""A run's folder: `metrics.jsonl`, one `step-N.h5` for each save, and the latest `adapter`."""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path

from gradgate.files import trying_to
from gradgate.formats.hub import ADAPTER_CONFIG, CONFIG
from oracle.spec.errors import GradgateError

METRICS = "metrics.jsonl"
ADAPTER = "adapter"


def checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first."""
    found = (re.fullmatch(r"step-(\d+)\.h5", path.name) for path in folder.iterdir())
    return [folder / name for _, name in sorted((int(m[1]), m[0]) for m in found if m)]


class RunFolder:
    """Where one run writes. It is checked at once, but made only when a step has finished."""

    def __init__(self, path: Path) -> None:
        with trying_to(f"use {path} as the run's folder"):
            _check_free(path)
        self.path = path
        self.adapter_path = path / ADAPTER
        self._claimed = False

    def checkpoint_path(self, step: int) -> Path:
        return self.path / f"step-{step:06}.h5"

    def append_metrics(self, metrics: Mapping[str, float]) -> None:
        """JSON has no NaN or infinity, so those become null."""
        line = json.dumps({k: v if math.isfinite(v) else None for k, v in metrics.items()})
        path = self.path / METRICS
        mode = "a" if self._claimed else "x"  # of two runs started together, only one goes on
        with trying_to(f"write {path}"):
            self.path.mkdir(parents=True, exist_ok=True)
            with path.open(mode) as file:
                print(line, file=file)
        self._claimed = True


def _check_free(path: Path) -> None:
    nearest = next(folder for folder in (path, *path.parents) if _is_taken(folder))
    if not nearest.is_dir():
        raise NotADirectoryError("Not a directory")
    if nearest == path:
        if _is_taken(path / METRICS) or _is_taken(path / ADAPTER) or checkpoints_in(path):
            raise GradgateError(f"{path} already holds a run; choose another --out.")
        described = (path / CONFIG).exists() or (path / ADAPTER_CONFIG).exists()
        if described and any(path.glob("*.safetensors")):
            raise GradgateError(f"{path} holds a model; choose another --out.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PermissionError("Permission denied")


def _is_taken(path: Path) -> bool:
    return path.exists() or path.is_symlink()
