"""Reading JSON objects, one a line, indented, or all in one array, with their line numbers.

`json` parses each object. Only what lies between them is read here, since `json.load` would hold a
whole array in memory. ijson gives no line numbers, and neither it nor msgspec takes the NaN that
Python's `json` writes.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradgate.formats.datasets.cursor import Cursor
from gradgate.formats.row import (
    DECODER,
    NumberedRow,
    Object,
    RowError,
    at_line,
    attempt,
    check_length,
    check_values,
    excerpt,
)
from gradgate.formats.text import check_bytes

_INDENTED = re.compile(r"\{[ \t]*\n")
_LONGEST_WORD = len("\\ud83d\\ude00")  # the parser blames the start of a word that is cut off
_SHOWN = 20  # characters of a row that is no object
_ANY_JSON = json.JSONDecoder(strict=False)  # only to find where a row ends
_TOO_LONG = "a file must hold one array of rows, or one row a line"


def read_objects(path: Path) -> Iterator[NumberedRow]:
    cursor = Cursor(path)
    if cursor.skip("["):
        return _array(path, cursor)
    cursor.read_more()
    return _indented(path, cursor) if _INDENTED.match(cursor.text) else _lines(cursor)


def _lines(cursor: Cursor) -> Iterator[NumberedRow]:
    margin = None  # the column of the last line that was no whole object
    while cursor.peek():
        line, column = cursor.line, cursor.column
        try:
            text = cursor.take_line(_TOO_LONG).removesuffix("\n")  # a string may hold U+2028
        except RowError as problem:
            yield line, problem
            cursor.drop_line()
            continue
        if margin and column > margin:
            yield line, RowError("the line is indented as a part of the broken row above it")
        else:
            row = attempt(_line, text, line, column)
            margin = column if isinstance(row, RowError) else None
            yield line, row


def _indented(path: Path, cursor: Cursor) -> Iterator[NumberedRow]:
    """Read objects of several lines each, as jq prints them."""
    while cursor.peek():
        with at_line(path, line := cursor.line):
            row = _take_object(cursor)
        yield line, row


def _array(path: Path, cursor: Cursor) -> Iterator[NumberedRow]:
    has_comma = True
    while cursor.peek() not in ("]", ""):
        with at_line(path, line := cursor.line):
            if not has_comma:
                raise RowError("a comma is missing before this row")
            row = _take_object(cursor)
        yield line, row
        has_comma = cursor.skip(",")
    is_closed, more = cursor.skip("]"), cursor.peek()
    with at_line(path, cursor.line):
        if not is_closed:
            raise RowError("the file ends before the array's closing bracket")
        if more:
            raise RowError("more follows the array's closing bracket")


def _line(text: str, line: int, column: int) -> Object:
    check_bytes(text)
    _check_start(text)
    try:
        row, end = _value_at(text, 0, DECODER)
    except json.JSONDecodeError as error:
        raise _broken(error, 0, line, column) from None
    if rest := text[end:].strip():
        raise RowError(f"{excerpt(rest)} follows the object; give each row its own line")
    return dict(row)


def _take_object(cursor: Cursor) -> Object | RowError:
    """Consume one row. An error is returned if the row's end is known, and otherwise raised."""
    line, column = cursor.line, cursor.column
    return attempt(_line, _take_value(cursor), line, column)


def _take_value(cursor: Cursor) -> str:
    """Consume one JSON value's text, refilling the buffer while that may be cutting it off."""
    while True:
        text, start = cursor.text, cursor.at
        try:
            _, end = _value_at(text, start, _ANY_JSON)
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated") or len(text) - error.pos <= _LONGEST_WORD:
                check_length(len(text) - start, _TOO_LONG)
                if cursor.read_more():
                    continue
            check_bytes(text[start : error.pos + 1])
            _check_start(text[start : start + _SHOWN])
            raise _broken(error, start, cursor.line, cursor.column) from None
        check_length(end - start, _TOO_LONG)
        return cursor.take(end)


def _check_start(text: str) -> None:
    start = text[:_SHOWN].partition("\n")[0]
    if start[0] == "[":
        raise RowError("a JSON array starts here, but each row must be one object")
    if start[0] != "{":
        raise RowError(
            f'the row is not an object like {{"text": "..."}}, but starts with {excerpt(start)}'
        )


def _value_at(text: str, start: int, decoder: json.JSONDecoder) -> tuple[Any, int]:
    check_values(text, start)
    try:
        return decoder.raw_decode(text, start)
    except json.JSONDecodeError:
        raise
    except (RecursionError, ValueError):
        raise RowError("the row is nested too deeply or holds too long a number") from None


def _broken(error: json.JSONDecodeError, start: int, line: int, column: int) -> RowError:
    """A syntax error as a RowError. The object begins at `start`, in this line and column."""
    newlines = error.doc.count("\n", start, error.pos)
    where = f"column {column + error.pos - start}"
    if newlines:
        where = f"line {line + newlines}, column {error.colno}"
    return RowError(f"not one whole JSON object ({error.msg.removesuffix(' at')} at {where})")
