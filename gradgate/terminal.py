"""Printing text that came from a user, a file or a model, as text and nothing more."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from gradgate.oracle.spec.errors import GradgateError

COULD_NOT_RUN = 2  # the exit status after a `complaint`

# Control characters but tab and newline, and the surrogates that stand for undecodable bytes.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Replace whatever a terminal would obey rather than show."""
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text)


def one_line(text: str) -> str:
    return printable(text.replace("\n", " "))


def say(line: str) -> None:
    """Print one line of results on stdout."""
    print(one_line(line), flush=True)


def note(line: str) -> None:
    """Print one line beside the results, on stderr."""
    print(one_line(line), file=sys.stderr, flush=True)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def complaint(error: BaseException) -> str | None:
    """The line that reports an error which the user can mend. A bug has none, but a traceback."""
    if isinstance(error, GradgateError):
        return str(error)
    if isinstance(error, MemoryError):
        return "This machine ran out of memory; use a smaller model, batch or row length."
    if isinstance(error, OSError):  # such as a full disk under stdout
        where = f"{error.filename}: " if error.filename else ""
        return f"{where}{error.strerror or error}."
    return None


@contextmanager
def optional_output() -> Iterator[None]:
    """Drop what cannot be written to stdout or stderr, instead of raising."""
    out: Any = _Optional(sys.stdout, "stdout")
    err: Any = sys.stderr and _Optional(sys.stderr, "stderr")
    with redirect_stdout(out), redirect_stderr(err):
        yield


class _Optional:
    """A stream that goes to the null device from its first error on."""

    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream, self._name, self._failed = stream, name, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[[], object]) -> None:
        if self._failed:
            return
        try:
            action()
        except OSError as error:
            self._failed = True
            # Python flushes what is left when it exits, and a failure would change the status.
            with suppress(OSError), open(os.devnull, "wb") as nothing:  # noqa: PTH123
                os.dup2(nothing.fileno(), self._stream.fileno())
            note(f"Going on without {self._name}: {error.strerror or error}.")
