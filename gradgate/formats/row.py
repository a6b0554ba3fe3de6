"""What all readers of rows share: size limits, checks of values, and errors that name a line."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gradgate.formats.compression import suffix_of
from gradgate.oracle.spec.errors import GradgateError

Object = dict[str, Any]

LONGEST = 2**25  # characters, or bytes in Parquet and Arrow
MOST_VALUES = 2**20  # in JSON, by its commas and opening brackets
DEEPEST = 64  # lists and objects within one another

# The next bracket or comma that is not within a string, or the end.
_MARK = re.compile(r'(?:[^][{},"]++|"(?:[^"\\]++|\\.)*+"?)*+([][{},]|\Z)', re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")
_DEEPER = {"[": 1, "{": 1, ",": 0, "]": -1, "}": -1}


class RowError(GradgateError):
    """An error in one row, worded as a clause. `at_line` makes a sentence of it."""


class Struct(Object):
    """An Arrow or Parquet struct without its null fields, whose keys are listed in `nulls`."""

    def __init__(self, padded: Object) -> None:
        super().__init__((key, value) for key, value in padded.items() if value is not None)
        self.nulls = [key for key in padded if key not in self]


# A row's line, and the row or its error. A reader goes on after an error that it yields, and raises
# one after which it cannot tell where the next row starts.
NumberedRow = tuple[int, Object | RowError]


def place(path: Path, line: int, count: int = 1) -> str:
    """A row's location for a message, such as "a.jsonl, line 3 and 2 more"."""
    unit = "row" if suffix_of(path) in (".parquet", ".arrow") else "line"
    more = f" and {count - 1:,} more" if count > 1 else ""
    return f"{path}, {unit} {line}{more}"


@contextmanager
def at_line(path: Path, line: int) -> Iterator[None]:
    """Turn a RowError into a GradgateError that names the file and line."""
    try:
        yield
    except RowError as problem:
        raise GradgateError(f"{place(path, line)}: {problem}.") from None


def refusal(path: Path, line: int, cause: object) -> GradgateError:
    """The error for a bad row that could be skipped."""
    return GradgateError(f"{place(path, line)}: {cause}. --skip-bad-rows leaves such rows out.")


def attempt(read: Callable[..., Object], *arguments: Any) -> Object | RowError:
    """Call `read`, and return its row or the RowError that it raises."""
    try:
        return read(*arguments)
    except RowError as problem:
        return problem


def check_length(size: int, hint: str = "split it", unit: str = "characters") -> None:
    if size > LONGEST:
        raise RowError(f"the row is longer than {LONGEST:,} {unit}; {hint}")


def check_values(text: str, start: int = 0) -> None:
    """Refuse JSON with too many values, before parsing takes 25 times the text's memory."""
    if len(text) - start <= MOST_VALUES:
        return
    depth = values = 0
    for mark in _MARK.finditer(text, start):
        if not mark[1] or (depth := depth + _DEEPER[mark[1]]) <= 0:
            return  # at the end of the text, or of the row
        values += mark[1] in "[{,"
        if values > MOST_VALUES:
            raise RowError(f"the row has more than {MOST_VALUES:,} values; split it")


def check_encodable(value: object, what: str, depth: int = 0) -> None:
    """Refuse lone surrogates, which no tokenizer takes, and nesting that is too deep to walk."""
    if isinstance(value, str):
        if not value.isascii() and (half := _SURROGATE.search(value)):
            raise RowError(f"{what} holds {excerpt(half[0])}, half of a surrogate pair")
    elif isinstance(value, list | dict):
        if depth == DEEPEST:
            raise RowError(f"{what} is nested more than {DEEPEST} deep")
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            check_encodable(item, what, depth + 1)


def excerpt(value: object) -> str:
    """The value as JSON for a message, in at most 60 printable characters."""
    try:
        start = json.dumps(value, ensure_ascii=False, default=repr)[:61]
    except RecursionError:
        return "a deeply nested value"
    shown = "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in start)
    return shown if len(shown) <= 60 else f"{shown[:57]}..."


def parse(text: str, what: str) -> Any:
    """Parse JSON that a row holds inside a string."""
    check_values(text)
    try:
        return DECODER.decode(text)
    except (ValueError, RecursionError):
        is_repr = text.lstrip("[{ ").startswith("'")
        hint = "; it looks like Python's repr, so write it with json.dumps" if is_repr else ""
        raise RowError(f"{what} is not valid JSON: {excerpt(text)}{hint}") from None


def string(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise RowError(f"{what} is {excerpt(value)}, not a string")
    return value


def objects(value: object, what: str) -> list[Object]:
    """The value as a list of objects. It may also be one object, or a string of JSON."""
    if isinstance(value, str):
        value = parse(value, what)
    if isinstance(value, dict) and value and all(isinstance(v, list) for v in value.values()):
        with suppress(ValueError):  # Hugging Face's Sequence stores a list for each key
            return [dict(zip(value, v, strict=True)) for v in zip(*value.values(), strict=True)]
    found = [value] if isinstance(value, dict) else value
    if not isinstance(found, list) or not all(isinstance(item, dict) for item in found):
        raise RowError(f"{what} is {excerpt(value)}, not a list of objects")
    return found


def folded(found: Object, known: Collection[str]) -> Object:
    """The object with its `known` keys in lower case and without surrounding spaces."""
    pairs = [(fold(key) if fold(key) in known else key, value) for key, value in found.items()]
    if len(result := dict(pairs)) == len(pairs):
        return result
    # Two spellings of a key may meet if one is null, as in a table of mixed rows.
    return result | without_repeats([(key, value) for key, value in pairs if value is not None])


def fold(name: str) -> str:
    return name.strip().lower()


def without_repeats(pairs: list[tuple[str, Any]]) -> Object:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise RowError(f"the key {excerpt(key)} appears twice")
    return found


DECODER = json.JSONDecoder(object_pairs_hook=without_repeats)
