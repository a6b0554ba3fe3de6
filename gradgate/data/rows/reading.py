"""Reading a file of rows in any format as texts, conversations and token ids, one at a time."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from gradgate.data.rows.columns import Columns, KeysError
from gradgate.data.rows.kinds import Row, is_excluded
from gradgate.data.rows.messages import is_empty_reply, is_empty_turn, without_empty_replies
from gradgate.data.rows.sniffing import rows_suffix
from gradgate.data.rows.token_ids import TokenIds
from gradgate.formats.datasets.columnar import read_arrow, read_parquet
from gradgate.formats.datasets.jsonl import read_objects
from gradgate.formats.datasets.table import read_table
from gradgate.formats.row import NumberedRow, Object, RowError, excerpt, parse, place, refusal
from gradgate.oracle.spec.errors import GradgateError

TABLES = (".csv", ".tsv")
# What becomes of a row, with the warning that counts such rows.
_EMPTY = "Left out {count:,} of {rows:,} rows of {path} as empty."
_OFF = "Left out {count:,} of {rows:,} rows of {path} as marked not to train, first in {first}."
_NO_REPLY = "Dropped {count:,} of {rows:,} rows of {path} for an empty reply, first in {first}."
_MASKED = "Dropped {count:,} of {rows:,} rows of {path} as wholly masked, first in {first}."
_SOME_REPLY = "{where}: an empty reply is not trained, though the row's others are."
_NO_PROMPT = "{where}: a prompt is empty, and its reply is trained."
_TURNS = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value)"\s*:', re.IGNORECASE)


def read_rows(path: Path, columns: Mapping[str, str] | None = None) -> Iterator[tuple[int, Row]]:
    """Yield each row with its line. The first bad one is an error."""
    for count, (line, row) in enumerate(rows_or_errors(path, columns)):
        if isinstance(row, KeysError) and not count:  # then the other rows' are likely the same
            raise GradgateError(f"{place(path, line)}: {row}.")
        if isinstance(row, RowError):
            raise refusal(path, line, row)
        yield line, row


def first_row(
    path: Path, columns: Mapping[str, str] | None = None, skip_bad_rows: bool = False
) -> Row | None:
    """The first row that `tokenise` would take, or None if it takes none. It warns of nothing."""
    with warnings.catch_warnings(action="ignore"):
        rows = (rows_or_errors if skip_bad_rows else read_rows)(path, columns)
        return next((row for _, row in rows if not isinstance(row, RowError)), None)


def rows_or_errors(
    path: Path, columns: Mapping[str, str] | None = None
) -> Iterator[tuple[int, Row | RowError]]:
    """Yield each row, or its RowError, with its line. Warnings count what is left out."""
    parts, suffix, rows = Columns(columns), rows_suffix(path), 0
    counts: Counter[str] = Counter()
    firsts: dict[str, int] = {}
    for line, found in objects_in(path, suffix, parts):
        rows += 1
        row: Row | RowError | None
        try:
            row, remark = (found, "") if isinstance(found, RowError) else _row(found, parts, suffix)
        except RowError as problem:
            row, remark = problem, ""
        if remark:
            counts[remark] += 1
            firsts.setdefault(remark, line)
        if row is not None:
            yield line, row

    if not rows:
        raise GradgateError(f"{path} holds no rows.")
    if counts[_EMPTY] == rows:
        raise GradgateError(f"Every row of {path} is empty.")
    if parts.never_seen:
        names = excerpt(list(parts.never_seen))
        raise GradgateError(f"--columns names {names}, which no row of {path} has.")
    for remark, line in firsts.items():
        first, where = place(path, line).rpartition(", ")[2], place(path, line, counts[remark])
        said = remark.format(count=counts[remark], rows=rows, path=path, first=first, where=where)
        warnings.warn(said, stacklevel=2)
    if parts.unused:
        names = excerpt(list(parts.unused))
        warnings.warn(f"The keys {names} of {path} are not used.", stacklevel=2)


def _row(found: Object, parts: Columns, suffix: str | None) -> tuple[Row | None, str]:
    """The row unless it is left out, and any warning that counts it."""
    kind, values = parts.recognise(nan_as_null(found))
    if kind.is_empty(values):
        return None, _EMPTY
    if is_excluded(values, kind):
        return None, _OFF
    row = kind.read(with_turns(values) if suffix in TABLES else values)
    if isinstance(row, str):
        return row, ""
    if isinstance(row, TokenIds):
        return (row, "") if row.is_trained[1:].any() else (None, _MASKED)
    if any(map(is_empty_reply, row.messages)):
        rest = without_empty_replies(row)
        return rest, _SOME_REPLY if rest else _NO_REPLY
    has_no_prompt = any(turn["role"] == "user" and is_empty_turn(turn) for turn in row.messages)
    return row, _NO_PROMPT if has_no_prompt else ""


def nan_as_null(found: Object) -> Object:
    """Replace NaN by None, since pandas marks a missing value so, even in a column of text."""
    return {k: None if isinstance(v, float) and math.isnan(v) else v for k, v in found.items()}


def objects_in(path: Path, suffix: str | None, parts: Columns) -> Iterator[NumberedRow]:
    if suffix == ".parquet":
        return read_parquet(path, parts.is_wanted)
    if suffix == ".arrow":
        return read_arrow(path, parts.is_wanted)
    return read_table(path, parts.score) if suffix in TABLES else read_objects(path)


def with_turns(cells: Object) -> Object:
    """Parse a table's prompt or completion if it holds a list of turns as JSON."""
    lists = (key for key in ("prompt", "completion") if _TURNS.match(cells.get(key, "")))
    return cells | {key: parse(cells[key], f'"{key}"') for key in lists}
