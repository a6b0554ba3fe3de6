"""Files of JSON objects, one a line or all in one array, each with the line where it starts.

`json` parses each object. Only what lies between them is read here, since `json.load` would hold a
whole array in memory and say nothing of its rows' lines.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from gradgate.formats.cursor import Cursor
from gradgate.formats.row import (
    DECODER,
    Object,
    RowError,
    at_line,
    check_length,
    check_values,
    excerpt,
)

_INDENTED = re.compile(r"\{[ \t]*\n")
_LONGEST_WORD = len("\\ud83d\\ude00")  # the parser blames the start of a word that is cut off
_TOO_LONG = "a file must hold one array of rows, or one row a line"


def read_objects(path: Path) -> Iterator[tuple[int, Object]]:
    cursor = Cursor(path)
    if cursor.skip("["):
        yield from _array(path, cursor)
        return
    cursor.read_more()
    indented = _INDENTED.match(cursor.text)  # objects of several lines each, as jq prints them
    while cursor.peek():
        with at_line(path, line := cursor.line):
            row = _take_object(cursor) if indented else _take_line(cursor)
        yield line, row


def _array(path: Path, cursor: Cursor) -> Iterator[tuple[int, Object]]:
    is_parted = True
    while cursor.peek() not in ("]", ""):
        with at_line(path, line := cursor.line):
            if not is_parted:
                raise RowError("a comma is missing before this row")
            row = _take_object(cursor)
        yield line, row
        is_parted = cursor.skip(",")
    is_closed, more = cursor.skip("]"), cursor.peek()
    with at_line(path, cursor.line):
        if not is_closed:
            raise RowError("the file ends before the array's closing bracket")
        if more:
            raise RowError("more follows the array's closing bracket")


def _take_line(cursor: Cursor) -> Object:
    _check_start(cursor)
    line, column = cursor.line, cursor.column
    text = cursor.take_line(_TOO_LONG).removesuffix("\n")  # JSON allows U+2028 inside a string
    try:
        row, end = _object_at(text, 0)
    except json.JSONDecodeError as error:
        raise _broken(error, 0, line, column) from None
    if rest := text[end:].strip():
        raise RowError(f"{excerpt(rest)} follows the object; give each row its own line")
    return row


def _take_object(cursor: Cursor) -> Object:
    """Read on for as long as the fault may only be that the text in memory ends too soon."""
    _check_start(cursor)
    while True:
        text, start = cursor.text, cursor.at
        try:
            row, end = _object_at(text, start)
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated") or len(text) - error.pos <= _LONGEST_WORD:
                check_length(len(text) - start, _TOO_LONG)
                if cursor.read_more():
                    continue
            raise _broken(error, start, cursor.line, cursor.column) from None
        check_length(end - start, _TOO_LONG)
        cursor.take(end)
        return row


def _check_start(cursor: Cursor) -> None:
    start = cursor.text[cursor.at : cursor.at + 20].partition("\n")[0]
    if start[0] == "[":
        raise RowError("a JSON array starts here, but each row must be one object")
    if start[0] != "{":
        raise RowError(
            f'the row is not an object like {{"text": "..."}}, but starts with {excerpt(start)}'
        )


def _object_at(text: str, start: int) -> tuple[Object, int]:
    check_values(text, start)
    try:
        return DECODER.raw_decode(text, start)
    except json.JSONDecodeError:
        raise
    except (RecursionError, ValueError):
        raise RowError("the row is nested too deeply or holds too long a number") from None


def _broken(error: json.JSONDecodeError, start: int, line: int, column: int) -> RowError:
    """The object begins at `start` of the error's text, and in this line and column of the file."""
    newlines = error.doc.count("\n", start, error.pos)
    where = f"column {column + error.pos - start}"
    if newlines:
        where = f"line {line + newlines}, column {error.colno}"
    return RowError(f"not one whole JSON object ({error.msg.removesuffix(' at')} at {where})")
