"""The command line: one module a command, each importing the heavy parts only when it runs."""

import io
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from gradgate import __version__
from gradgate.cli.bench import bench
from gradgate.cli.check import check
from gradgate.cli.data import data
from gradgate.cli.eval import evaluate
from gradgate.cli.export import export
from gradgate.cli.fuzz import fuzz
from gradgate.cli.generate import generate
from gradgate.cli.parity import parity
from gradgate.cli.plan import plan
from gradgate.cli.train import train
from gradgate.terminal import note, say
from oracle.spec.errors import GradgateError

COULD_NOT_RUN = 2

# Its home differs between Typer's versions.
UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(parity)
app.command()(fuzz)
app.command()(check)
app.command()(bench)
app.command()(data)
app.command()(plan)
app.command()(train)
app.command("eval")(evaluate)
app.command()(generate)
app.command()(export)


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"gradgate {__version__}")
        raise typer.Exit


@app.callback()
def _gradgate(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train language models without PyTorch, with gradients that are checked first."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. What the user can mend is one line on stderr."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if sys.stdout is None:  # it was closed
        sys.stdout = io.StringIO()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # its encoding may lack what a model writes
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
            return app(arguments or ["--help"], "gradgate", standalone_mode=False) or 0
    except UsageError as error:
        note(f"Error: {error.format_message()}")
    except GradgateError as error:
        note(f"Error: {error}")
    except MemoryError:
        note("Error: This machine ran out of memory; use a smaller model, batch or row length.")
    except OSError as error:  # such as a full disk under stdout; Typer sees to a broken pipe
        where = f"{error.filename}: " if error.filename else ""
        note(f"Error: {where}{error.strerror or error}.")
    return COULD_NOT_RUN
