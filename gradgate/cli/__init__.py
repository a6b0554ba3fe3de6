"""The command line: one module a command, each importing the heavy parts only when it runs."""

import io
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from gradgate.cli.bench import bench
from gradgate.cli.check import check
from gradgate.cli.data import data
from gradgate.cli.doctor import doctor
from gradgate.cli.eval import evaluate
from gradgate.cli.export import export
from gradgate.cli.flags import GroupedCommand, with_flags
from gradgate.cli.fuzz import fuzz
from gradgate.cli.generate import generate
from gradgate.cli.parity import parity
from gradgate.cli.plan import plan
from gradgate.cli.train import train
from gradgate.terminal import COULD_NOT_RUN, complaint, note, say
from gradgate.version import __version__

UsageError: Any = typer.BadParameter.__base__  # its home differs between Typer's versions

# A stray argument is most often a file from a glob that the shell has expanded, or a bare prompt.
_EACH_FILE = "give each file its own --data, or put a glob in quotes"
_STRAY_ARGUMENT_HINTS = {
    "train": _EACH_FILE,
    "plan": _EACH_FILE,
    "generate": "give the text as --prompt, in quotes",
}

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (parity, fuzz, check, bench, data, plan, train, evaluate, generate, export, doctor):
    app.command(
        "eval" if command is evaluate else command.__name__,
        cls=GroupedCommand if command in (plan, train) else None,
    )(with_flags(command))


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


def _show_warning(message: object, *_: object, **__: object) -> None:
    """Print a warning without its source line. The items of a list in it get a line each."""
    first, *items = str(message).split("\n  ")
    note(f"Warning: {first}")
    for item in items:
        note(f"  {item}")


def _usage(error: Any) -> str:
    message = error.format_message()
    hint = _STRAY_ARGUMENT_HINTS.get(error.ctx and error.ctx.command.name)
    return f"{message}; {hint}." if hint and "unexpected extra argument" in message else message


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. What the user can mend is one line on stderr."""
    arguments = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if sys.stdout is None:  # it was closed
        sys.stdout = io.StringIO()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # its encoding may lack what a model writes
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return app(arguments, "gradgate", standalone_mode=False, obj=arguments) or 0
    except Exception as error:
        if not (line := _usage(error) if isinstance(error, UsageError) else complaint(error)):
            raise
        note(f"Error: {line}")
        return COULD_NOT_RUN
