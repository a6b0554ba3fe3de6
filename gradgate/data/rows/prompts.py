"""Reading a data file as prompts: its rows without their last replies, or a text's lines."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gradgate.data.rows.columns import Columns
from gradgate.data.rows.files import kind_of
from gradgate.data.rows.kinds import PROMPT_KINDS, TEXT, TOKEN_IDS, Kind, conversation_of
from gradgate.data.rows.messages import Conversation
from gradgate.data.rows.reading import TABLES, nan_as_null, objects_in, with_turns
from gradgate.data.rows.sniffing import FIRST_KEY, rows_suffix
from gradgate.data.rows.token_ids import TokenIds
from gradgate.formats.row import Object, RowError, excerpt, fold, place
from gradgate.formats.text import decoded, read_text
from gradgate.oracle.spec.errors import GradgateError

_ID = "id"


class PromptRow(NamedTuple):
    """A row's prompt, any reply that it has to that, and its own id.

    A string is a text to continue if it `is_text`, and otherwise whatever `--prompt` would be.
    """

    prompt: str | Conversation | list[int]
    is_text: bool = False
    reference: object = None
    id: object = None


def read_prompts(
    path: Path, columns: Mapping[str, str] | None = None
) -> Iterator[tuple[int, PromptRow | RowError]]:
    """Yield each prompt, or its row's RowError, with its line. A warning counts the empty rows."""
    if kind_of(path) == "tokens":
        raise GradgateError(f"{path} is a stream of tokens, in which no prompt ends.")
    suffix = rows_suffix(path)
    if not suffix and FIRST_KEY.match(next(decoded(path, keeps_bad_bytes=True), "")):
        suffix = ".jsonl"
    if suffix:
        return _rows(path, suffix, Columns(columns, PROMPT_KINDS, extra=(_ID,)))
    if columns:
        raise GradgateError(f"--columns names the parts of rows, but {path} is plain text.")
    lines = enumerate(read_text(path).split("\n"), 1)
    return ((number, PromptRow(line)) for number, line in lines if line.strip())


def _rows(path: Path, suffix: str, parts: Columns) -> Iterator[tuple[int, PromptRow | RowError]]:
    empty = []
    for line, found in objects_in(path, suffix, parts):
        row: PromptRow | RowError
        try:
            if isinstance(found, RowError):
                raise found
            kind, values = parts.recognise(found := nan_as_null(found))
            if kind.is_empty(values):
                empty.append(line)
                continue
            own = next((value for key, value in found.items() if fold(key) == _ID), None)
            row = _row(kind, with_turns(values) if suffix in TABLES else values)._replace(id=own)
        except RowError as problem:
            row = problem
        yield line, row
    if parts.never_seen:
        names = excerpt(list(parts.never_seen))
        raise GradgateError(f"--columns names {names}, which no row of {path} has.")
    if empty:
        warnings.warn(f"Left out as empty: {place(path, empty[0], len(empty))}.", stacklevel=2)
    if parts.unused:
        names = excerpt(list(parts.unused))
        warnings.warn(f"The keys {names} of {path} are not used.", stacklevel=2)


def _row(kind: Kind, values: Object) -> PromptRow:
    if kind in (TEXT, TOKEN_IDS):
        read = kind.read(values)
        return _ids(read) if isinstance(read, TokenIds) else PromptRow(read, is_text=True)
    whole = conversation_of(values, kind, needs_reply=False)
    turns, reference = whole.messages, None
    if turns and turns[-1]["role"] == "assistant":
        *turns, last = turns
        reference = last if last.get("tool_calls") else last["content"] or None
    if all(turn["role"] == "system" for turn in turns):
        raise RowError("the conversation has no turn to reply to")
    is_bare = len(turns) == 1 and not (whole.tools or whole.variables)
    if is_bare and kind.keys[0] == "prompt" and not isinstance(values["prompt"], list):
        return PromptRow(turns[0]["content"], reference=reference)
    return PromptRow(replace(whole, messages=turns), reference=reference)


def _ids(row: TokenIds) -> PromptRow:
    """The ids before the last stretch of trained ones, or all if none before them is masked."""
    if row.starts.size:
        raise RowError("the row packs several examples, so it is no prompt")
    starts = np.flatnonzero(row.is_trained[2:] & ~row.is_trained[1:-1]) + 2
    end = starts[-1] if starts.size else row.ids.size
    return PromptRow(row.ids[:end].tolist(), reference=row.ids[end:].tolist() or None)
