"""The one line that reports what the user can mend."""

from typing import Any

import typer

from gradgate.oracle.spec.errors import GradgateError

COULD_NOT_RUN = 2

# Its home differs between Typer's versions.
UsageError: Any = typer.BadParameter.__base__

# A stray argument is most often a file from a glob that the shell has expanded, or a bare prompt.
_EACH_FILE = "give each file its own --data, or put a glob in quotes"
_STRAY_ARGUMENT_HINTS = {
    "train": _EACH_FILE,
    "plan": _EACH_FILE,
    "generate": "give the text as --prompt, in quotes",
}


def complaint(error: BaseException) -> str | None:
    """None for a bug, which deserves its traceback."""
    if isinstance(error, UsageError):
        return _with_hint(error)
    if isinstance(error, GradgateError):
        return str(error)
    if isinstance(error, MemoryError):
        return "This machine ran out of memory; use a smaller model, batch or row length."
    if isinstance(error, OSError):  # such as a full disk under stdout; Typer sees to a broken pipe
        where = f"{error.filename}: " if error.filename else ""
        return f"{where}{error.strerror or error}."
    return None


def _with_hint(error: Any) -> str:
    message = error.format_message()
    hint = _STRAY_ARGUMENT_HINTS.get(error.ctx and error.ctx.command.name)
    return f"{message}; {hint}." if hint and "unexpected extra argument" in message else message
