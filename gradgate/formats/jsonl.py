"""JSON Lines: one object a line, with a document under the key `text`."""

import json
import warnings
from pathlib import Path

from gradgate.formats.text import read_text
from oracle.spec.errors import GradgateError

SUFFIXES = (".jsonl", ".ndjson", ".json")


def read_documents(path: Path) -> list[str]:
    """Each row's text. Blank lines are no rows; rows without any text are counted and left out."""
    rows = []
    # Not splitlines(): JSON allows U+2028 and the like inside a string.
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if line.strip():
                rows.append(_text_of(line))
        except GradgateError as problem:
            raise GradgateError(f"{path}, line {number}: {problem}.") from None

    documents = [text for text in rows if text.strip()]
    if not documents:
        raise GradgateError(f"Every row of {path} has an empty text.")
    if empty := len(rows) - len(documents):
        warnings.warn(f"Left out {empty} of {len(rows)} rows of {path} as empty.", stacklevel=2)
    return documents


def _text_of(line: str) -> str:
    if line.lstrip().startswith("["):
        raise GradgateError("a JSON array starts here, but each line must be one object")
    try:
        row = json.loads(line, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise GradgateError(f"not one whole JSON object ({reason})") from None
    except (RecursionError, ValueError):
        raise GradgateError("the row is nested too deeply or holds too long a number") from None

    if not isinstance(row, dict):
        raise GradgateError('the row is not an object like {"text": "..."}')
    if "text" not in row:
        raise GradgateError(f'the row has no key "text", only {_excerpt(list(row))}')
    text = row["text"]
    if not isinstance(text, str):
        raise GradgateError(f'"text" is {_excerpt(text)}, not a string')
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = _excerpt(text[error.start])
        raise GradgateError(f'"text" holds {half}, half of a surrogate pair') from None
    return text


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if sum(key == "text" for key, _ in pairs) > 1:
        raise GradgateError('the key "text" appears twice')
    return dict(pairs)


def _excerpt(value: object) -> str:
    shown = json.dumps(value)
    return shown if len(shown) <= 60 else f"{shown[:57]}..."
