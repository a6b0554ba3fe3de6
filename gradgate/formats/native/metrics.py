"""`metrics.jsonl`: one line of JSON for each step of a run."""

import json
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from gradgate.files import atomic_write, trying_to

_UNKNOWN = dict.fromkeys(("loss", "lr", "grad_norm", "tokens", "tokens_per_s", "applied"))


def append_metrics(path: Path, metrics: Mapping[str, float]) -> None:
    """Append one step's line. JSON has no NaN or infinity, so those become null."""
    with trying_to(f"write {path}"), path.open("ab") as file:
        file.write(_line({k: v if math.isfinite(v) else None for k, v in metrics.items()}))


def sync_metrics(path: Path) -> None:
    with trying_to(f"write {path}"), path.open("ab") as file:
        os.fsync(file.fileno())


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """Yield each step's metrics, and skip lines that are damaged."""
    with trying_to(f"read {path}"), suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):
                row = json.loads(line)
                if isinstance(row, dict) and isinstance(row.get("step"), int):
                    yield row


def rewind_metrics(path: Path, steps: int) -> None:
    """Rewrite the file with exactly one line for each of the first `steps`."""
    lost, rows = 0, read_metrics(path)
    row = next(rows, None)
    with atomic_write(path) as file:
        for step in range(1, steps + 1):
            while row and row["step"] < step:
                row = next(rows, None)
            found = row if row and row["step"] == step else None
            lost += not found
            file.write(_line(found or {"step": step} | _UNKNOWN))
    if lost:
        message = f"{path} had lost the lines of {lost:,} of {steps:,} steps, which now hold null."
        warnings.warn(message, stacklevel=2)


def _line(row: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(row)}\n".encode()
