"""CSV and TSV as spreadsheets save them: with any usual delimiter, perhaps below a title.

`csv` reads the cells. Its Sniffer guesses from counts of characters, which prose misleads, so the
header and the delimiter are instead those that give the most names that the caller knows.
"""

import csv
import re
import warnings
from collections.abc import Callable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from gradgate.formats import row
from gradgate.formats.datasets.cursor import Cursor
from gradgate.formats.row import NumberedRow, Object, RowError, at_line, check_length, excerpt, fold
from gradgate.formats.text import check_bytes
from gradgate.oracle.spec.errors import GradgateError

# How many of a line's names are known. It raises a RowError if they cannot be a header.
Score = Callable[[list[str]], int]

HEADER_WITHIN = 20  # lines
MOST_LINES = 2**20  # in a row

_LONGEST_HEADER = 2**16  # characters
_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # in a single column, a comma is part of the text
_SEP_LINE = re.compile(r'"?sep=([^"\n])"?\s*', re.IGNORECASE)
_TOO_LONG = "look for a quote that is left open"


class _Header(NamedTuple):
    """A candidate for the header: one line, split in one dialect."""

    line: int
    names: list[str]
    dialect: dict[str, Any]

    @property
    def width(self) -> int:
        return sum(bool(name.strip()) for name in self.names)


def read_table(path: Path, score: Score) -> Iterator[NumberedRow]:
    """Yield each row's cells by the header's names, with the line where the row starts."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * row.LONGEST))  # it is the whole process's
    header = _find_header(path, score)
    names = [fold(name) for name in header.names]
    repeats = 0
    for line, cells in _records(path, header):
        if isinstance(cells, RowError):
            yield line, cells
        elif all(fold(cell) == name for cell, name in zip_longest(cells, names, fillvalue="")):
            repeats += 1
        elif not _is_blank_line(cells, header):
            yield line, row.attempt(_named, cells, header)
    if repeats:
        warnings.warn(
            f"Left out the header of {path} where it recurs ({repeats:,}×).", stacklevel=2
        )


def _is_blank_line(cells: list[str], header: _Header) -> bool:
    """Whether the line holds no row. In a table of one column, a line of spaces is a cell."""
    if len(cells) == 1 and len(header.names) > 1:
        return not cells[0].strip()
    return not cells


def _could_be_rows(cells: list[str]) -> bool:
    """Whether the cells look like several rows of unquoted TSV that a stray quote has joined."""
    lines = "\t".join(cells).split("\n")
    is_indented = any(line.startswith("\t") for line in lines[1:])  # as code in a cell is
    is_even = all(line.count("\t") == len(cells) - 1 for line in lines)
    return len(lines) > 1 and is_even and not is_indented


def _find_header(path: Path, score: Score) -> _Header:
    """The first of the lines that score highest, with any delimiter."""
    candidates = list(_candidates(path))
    scores: dict[int, int] = {}
    problems: dict[int, RowError] = {}
    for at, header in enumerate(candidates):
        try:
            check_bytes("".join(header.names))
            points = score(header.names)
        except RowError as problem:
            problems[at] = problem
            continue
        # One known name below an equally wide line is a cell that happens to say "text".
        above = (other for other in candidates if other.line < header.line)
        if points > 1 or header.width == 1 or all(other.width != header.width for other in above):
            scores[at] = points
    if not scores:
        likeliest = min(problems, key=lambda at: candidates[at].width == 1, default=None)
        if likeliest is None:
            raise GradgateError(f"{path} has no header in its first {HEADER_WITHIN} lines.")
        with at_line(path, candidates[likeliest].line):
            raise problems[likeliest]
    best = candidates[max(scores, key=scores.__getitem__)]
    if titles := len({header.line for header in candidates if header.line < best.line}):
        warnings.warn(
            f"Left out {titles} line{'s' * (titles > 1)} above the header of {path}.", stacklevel=2
        )
    return best


def _candidates(path: Path) -> Iterator[_Header]:
    """The first lines that are not blank, each split in every way that it can be."""
    cursor, delimiters = Cursor(path), _DELIMITERS
    for line in range(1, HEADER_WITHIN + 1):
        with at_line(path, line):
            text = cursor.take_line(_TOO_LONG)[:_LONGEST_HEADER]
        if line == 1 and (sep := _SEP_LINE.fullmatch(text)):
            delimiters = sep[1]
        elif text.strip(f'{delimiters}" \n'):
            yield from _splittings(line, text, delimiters)


def _splittings(line: int, text: str, delimiters: str) -> Iterator[_Header]:
    for delimiter in [d for d in delimiters if d in text] or _NO_DELIMITER:
        # Only a header that has a space after each delimiter shows that the spaces are not text.
        spaced = delimiter in text and text.count(delimiter) == text.count(f"{delimiter} ")
        dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaced}
        yield _Header(line, next(csv.reader([text], **dialect)), dialect)


def _records(path: Path, header: _Header) -> Iterator[tuple[int, list[str] | RowError]]:
    """Yield the cells of each record below the header, with its first line."""
    cursor, size, text = Cursor(path), 0, ""
    for _ in range(header.line):
        cursor.take_line(_TOO_LONG)

    def lines() -> Iterator[str]:
        nonlocal size, text
        while text := cursor.take_line(_TOO_LONG):
            check_length(size := size + len(text), _TOO_LONG)
            if cursor.line - line > MOST_LINES:
                raise RowError(f"the row is longer than {MOST_LINES:,} lines; {_TOO_LONG}")
            yield text

    reader = csv.reader(lines(), strict=True, **header.dialect)
    while True:
        size = 0
        cells: list[str] | RowError | None
        with at_line(path, line := cursor.line):
            try:
                cells = next(reader, None)
            except csv.Error as error:
                cause = "is never closed" if "end of data" in str(error) else "ends inside a cell"
                cells = RowError(
                    f"a quote {cause}; put the whole cell in quotes, and double those within it"
                )
                if size > len(text) or not _is_whole_row(text, header):
                    raise cells from None
        if cells is None:
            return
        yield line, cells


def _is_whole_row(line: str, header: _Header) -> bool:
    """Whether the row ends with this line, although a quote in it is out of place."""
    cells = next(csv.reader([line], **header.dialect))
    return line.count('"') % 2 == 0 and len(cells) == len(header.names)


def _named(cells: list[str], header: _Header) -> Object:
    """Map the header's names to the cells. A column without a name goes by its number."""
    check_bytes("".join(cells))
    if header.dialect["delimiter"] == "\t" and _could_be_rows(cells):
        raise RowError(
            "quotes join lines that each look like a row; if they are rows, put the cell that "
            "opens with a quote in quotes and double those within it, or else save the file as CSV"
        )
    width = max(at for at, name in enumerate(header.names, 1) if name.strip())
    if not any(cells):
        cells = [""] * width
    if len(cells) < width or any(map(str.strip, cells[max(width, len(header.names)) :])):
        raise RowError(
            f"the row has {len(cells)} cell{'s' * (len(cells) > 1)}, but the header {width}; quote "
            f"any cell that holds {excerpt(header.dialect['delimiter'])} or a line break"
        )
    names = (name if name.strip() else f"column {at}" for at, name in enumerate(header.names, 1))
    return row.without_repeats(list(zip(names, cells, strict=False)))
