"""What the commands that check or time kernels share."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Option

from gradgate.files import atomic_write, trying_to
from gradgate.oracle.spec.errors import GradgateError

if TYPE_CHECKING:
    from gradgate.parity.report.results import CaseResult

FAILED = 1

Item = TypeVar("Item")

JsonOption = Annotated[
    Path | None,
    Option("--json", metavar="FILE", dir_okay=False, help="Also write the report as JSON."),
]
HtmlOption = Annotated[
    Path | None,
    Option("--html", metavar="FILE", dir_okay=False, help="Also draw the report as one HTML page."),
]


def choose(kind: str, names: Sequence[str], known: Mapping[str, Item]) -> list[Item]:
    for name in names:
        if name not in known:
            raise GradgateError(f"There is no {kind} {name!r}; choose from {', '.join(known)}.")
    return [known[name] for name in dict.fromkeys(names)]


def prepare_report(json: Path | None, html: Path | None = None) -> None:
    """Check that the reports can be written, before minutes of work."""
    if json and html and json.resolve() == html.resolve():
        raise GradgateError("--json and --html need two different files.")
    for path in filter(None, (json, html)):
        with trying_to(f"write {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()


def write_report(path: Path | None, report: Mapping[str, Any]) -> None:
    if path:
        with atomic_write(path) as file:
            file.write(json.dumps(report, indent=1, allow_nan=False).encode() + b"\n")


def write_page(path: Path | None, title: str, cases: Sequence["CaseResult"]) -> None:
    if path:
        from gradgate.parity.report.page import render_page

        with atomic_write(path) as file:
            file.write(render_page(title, cases).encode(errors="replace"))
