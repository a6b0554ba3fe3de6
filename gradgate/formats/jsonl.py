"""Files of JSON objects, one a line or all in one array, each with the line where it starts."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gradgate.formats.text import read_text
from oracle.spec.errors import GradgateError

Object = dict[str, Any]

_NOT_BLANK = re.compile(r"\S|\Z")
_ONE_LINE = re.compile(".*")  # not splitlines(): JSON allows U+2028 and the like inside a string
_ARRAY = re.compile(r"\s*\[")
_FIRST_KEY = re.compile(r'[\s\[]*\{\s*"\w+"\s*:')
_INDENTED = re.compile(r"\s*\{[ \t]*\n")


class RowError(GradgateError):
    """What is wrong with a row, as a clause. `at_line` makes a sentence of it."""


@contextmanager
def at_line(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except RowError as problem:
        raise GradgateError(f"{path}, line {line}: {problem}.") from None


def read_objects(path: Path) -> Iterator[tuple[int, Object]]:
    text = read_text(path)
    cursor = _Cursor(path, text)
    if _ARRAY.match(text):
        yield from _array(cursor)
        return
    indented = bool(_INDENTED.match(text))  # objects of several lines each, as jq prints them
    while cursor.peek():
        yield cursor.line, cursor.take_object() if indented else cursor.take_line()


def holds_rows(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson", ".json")


def looks_like_rows(text: str) -> bool:
    return bool(_FIRST_KEY.match(text))


def excerpt(value: object) -> str:
    try:
        start = json.dumps(value, ensure_ascii=False)[:61]
    except RecursionError:
        return "a deeply nested value"
    shown = "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in start)
    return shown if len(shown) <= 60 else f"{shown[:57]}..."


def parse(text: str, what: str) -> Any:
    """The value of JSON that a row holds inside a string."""
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError):
        raise RowError(f"{what} is not valid JSON: {excerpt(text)}") from None


def _array(cursor: "_Cursor") -> Iterator[tuple[int, Object]]:
    cursor.skip("[")
    while cursor.peek() not in ("]", ""):
        yield cursor.line, cursor.take_object()
        if not cursor.skip(",") and cursor.peek() not in ("]", ""):
            raise cursor.error("a comma is missing before this row")
    if not cursor.skip("]"):
        raise cursor.error("the file ends before the array's closing bracket")
    if cursor.peek():
        raise cursor.error("more follows the array's closing bracket")


class _Cursor:
    """A place in a file's text."""

    def __init__(self, path: Path, text: str) -> None:
        self._path, self._text, self._at = path, text, 0
        self.line = 1

    def peek(self) -> str:
        """Move to the next character that is not blank. The end of the file is ""."""
        self._move(self._find(_NOT_BLANK).start())
        return self._text[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def take_object(self) -> Object:
        with at_line(self._path, self.line):
            row, end = _object_at(self._text, self._at)
        self._move(end)
        return row

    def take_line(self) -> Object:
        start, self._at = self._at, self._find(_ONE_LINE).end()
        margin = self._text.rfind("\n", 0, start) + 1
        line = self._text[margin : self._at]
        with at_line(self._path, self.line):
            row, end = _object_at(line, start - margin)
            if rest := line[end:].strip():
                raise RowError(f"{excerpt(rest)} follows the object; give each row its own line")
        return row

    def error(self, cause: str) -> GradgateError:
        return GradgateError(f"{self._path}, line {self.line}: {cause}.")

    def _find(self, pattern: re.Pattern[str]) -> re.Match[str]:
        found = pattern.search(self._text, self._at)
        assert found
        return found

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to


def _object_at(text: str, start: int) -> tuple[Object, int]:
    if text[start] == "[":
        raise RowError("a JSON array starts here, but each row must be one object")
    if text[start] != "{":
        found = excerpt(text[start : start + 20].partition("\n")[0])
        raise RowError(f'the row is not an object like {{"text": "..."}}, but starts with {found}')
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text[start : error.pos] else ""
        reason = f"{error.msg.removesuffix(' at')} at {line}column {error.colno}"
        raise RowError(f"not one whole JSON object ({reason})") from None
    except (RecursionError, ValueError):
        raise RowError("the row is nested too deeply or holds too long a number") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> Object:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise RowError(f"the key {excerpt(key)} appears twice")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
