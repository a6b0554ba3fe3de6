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

Metrics = dict[str, Any]  # a line, with None for what is not finite

AUDIT_ROOM = 8  # characters, for three digits and an exponent in place of null
_UNKNOWN = dict.fromkeys(("loss", "lr", "grad_norm", "tokens", "tokens_per_s", "applied"))


def as_json(values: Mapping[str, float | None]) -> Metrics:
    """JSON has no NaN or infinity, so those become None."""
    return {k: x if x is not None and math.isfinite(x) else None for k, x in values.items()}


def append_metrics(path: Path, metrics: Metrics) -> int:
    """Append one step's line -> its place. One that awaits an `audit_error` has room for it."""
    with trying_to(f"write {path}"), path.open("ab") as file:
        place = file.tell()
        file.write(_line(as_json(metrics), room=AUDIT_ROOM * ("audit_error" in metrics)))
    return place


def amend_metrics(path: Path, place: int, metrics: Metrics) -> None:
    """Write a line again with its `audit_error`, which moves no other."""
    grown = len(_line(metrics)) - len(_line(metrics | {"audit_error": None}))
    with trying_to(f"write {path}"), path.open("r+b") as file:
        file.seek(place)
        file.write(_line(metrics, room=AUDIT_ROOM - grown))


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


def _line(row: Metrics, room: int = 0) -> bytes:
    return f"{json.dumps(row)}{' ' * room}\n".encode()
