"""What the gate's and the benchmark's commands share."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Option

from gradgate.files import atomic_write, trying_to
from oracle.spec.errors import GradgateError

FAILED = 1

Item = TypeVar("Item")

JsonOption = Annotated[
    Path | None,
    Option("--json", metavar="FILE", dir_okay=False, help="Also write the report here."),
]


def choose(kind: str, names: Sequence[str], known: Mapping[str, Item]) -> list[Item]:
    for name in names:
        if name not in known:
            raise GradgateError(f"There is no {kind} {name!r}; choose from {', '.join(known)}.")
    return [known[name] for name in dict.fromkeys(names)]


def prepare_report(path: Path | None) -> None:
    """Learn of a bad path now, not after minutes of work."""
    if path:
        with trying_to(f"write {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()


def write_report(path: Path | None, report: Mapping[str, Any]) -> None:
    if path:
        with atomic_write(path) as file:
            file.write(json.dumps(report, indent=1, allow_nan=False).encode() + b"\n")
