"""Printing text that came from a user, a file or a model, as text and nothing more."""

import re
import sys

# Control characters but tab and newline, and the surrogates that stand for undecodable bytes.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Replace whatever a terminal would obey rather than show."""
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text)


def one_line(text: str) -> str:
    return printable(text.replace("\n", " "))


def say(line: str) -> None:
    """One line of results, on stdout."""
    print(one_line(line), flush=True)


def note(line: str) -> None:
    """One line beside the results, on stderr."""
    print(one_line(line), file=sys.stderr, flush=True)
