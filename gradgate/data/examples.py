"""A data file as examples: token ids, and the positions among them that are trained."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple, overload

import numpy as np

from gradgate.data.chat import Chat, Rendering
from gradgate.data.marking import encode_marked
from gradgate.data.rows import Completion, read_rows
from gradgate.formats.jsonl import at_line
from gradgate.tokenizer import Tokenizer
from oracle.spec.arrays import Array
from oracle.spec.errors import GradgateError

_ROWS_AT_ONCE = 512


class Example(NamedTuple):
    input_ids: Array  # int32
    trained: Array  # positions in input_ids; never 0, which nothing predicts


@dataclass(frozen=True, eq=False)
class Examples(Sequence[Example]):
    """All the examples of a file, end to end, at five bytes a token."""

    ids: Array
    is_trained: Array
    bounds: Array  # (examples, 2): where each starts and ends
    dropped: int = 0  # rows in which no trained token was left
    truncated: int = 0  # examples that lost some of theirs

    def __len__(self) -> int:
        return len(self.bounds)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> "Examples": ...
    def __getitem__(self, index: int | slice) -> "Example | Examples":
        if isinstance(index, slice):
            return replace(self, bounds=self.bounds[index])
        part = slice(*self.bounds[index])
        return Example(self.ids[part], np.flatnonzero(self.is_trained[part]))


def read_examples(path: Path, tokenizer: Tokenizer, chat: Chat, seq_len: int | None) -> Examples:
    """An example for each row, cut to `seq_len` tokens."""
    kept, dropped, truncated, needed = [], 0, 0, []
    for ids, is_trained in _encoded(path, tokenizer, chat):
        is_trained[:1] = False
        if is_trained[:seq_len].any():
            truncated += bool(is_trained[seq_len or ids.size :].any())
            kept.append((ids[:seq_len].copy(), is_trained[:seq_len].copy()))
        else:
            dropped += 1
            needed += np.flatnonzero(is_trained)[:1].tolist()
    if not kept and needed:
        raise GradgateError(
            f"--seq-len {seq_len} cuts off every reply in {path}, since the earliest starts at "
            f"token {min(needed) + 1:,}; raise it."
        )
    if not kept:
        raise GradgateError(
            f"The tokenizer finds no token to train on in {path}; is it the model's?"
        )

    rows, masks = zip(*kept, strict=True)
    bounds = np.array(list(pairwise(np.cumsum([0, *map(len, rows)]))))
    return Examples(np.concatenate(rows), np.concatenate(masks), bounds, dropped, truncated)


class _Draft(NamedTuple):
    line: int
    rendering: Rendering
    is_bare: bool  # no template has put in the start and end tokens


def _encoded(path: Path, tokenizer: Tokenizer, chat: Chat) -> Iterator[tuple[Array, Array]]:
    drafts = _drafts(path, chat)
    while batch := list(islice(drafts, _ROWS_AT_ONCE)):
        try:
            encoded = encode_marked([draft.rendering for draft in batch], tokenizer)
        except GradgateError:
            _blame(path, batch, tokenizer)
            raise
        for draft, pair in zip(batch, encoded, strict=True):
            yield _framed(*pair, tokenizer) if draft.is_bare else pair


def _drafts(path: Path, chat: Chat) -> Iterator[_Draft]:
    remarks: dict[str, list[int]] = {}
    for line, row in read_rows(path):
        if isinstance(row, str):
            yield _Draft(line, Rendering(row, [(0, len(row))]), is_bare=True)
        elif isinstance(row, Completion) and not chat.is_own:
            prompt, completion = (message["content"] for message in row.messages)
            text = prompt + completion
            yield _Draft(line, Rendering(text, [(len(prompt), len(text))]), is_bare=True)
        else:
            with at_line(path, line):
                rendering = chat.render(row)
            for remark in rendering.remarks:
                remarks.setdefault(remark, []).append(line)
            yield _Draft(line, rendering, is_bare=False)
    for remark, lines in remarks.items():
        more = f" and {len(lines) - 1:,} more" if lines[1:] else ""
        warnings.warn(f"{path}, line {lines[0]}{more}: {remark}.", stacklevel=2)


def _framed(ids: Array, is_trained: Array, tokenizer: Tokenizer) -> tuple[Array, Array]:
    """Add the start and end tokens, unless the text has spelled them out."""
    start, end = tokenizer.start_of_text, [tokenizer.end_of_text]
    start = [] if ids[: len(start)].tolist() == start else start
    end = [] if end in ([None], ids[-1:].tolist()) else end
    return (
        np.concatenate([np.array(start, np.int32), ids, np.array(end, np.int32)]),
        np.concatenate([np.zeros(len(start), bool), is_trained, np.ones(len(end), bool)]),
    )


def _blame(path: Path, batch: Sequence[_Draft], tokenizer: Tokenizer) -> None:
    """Name the row that the tokenizer refuses."""
    for draft in batch:
        try:
            encode_marked([draft.rendering], tokenizer)
        except GradgateError as error:
            raise GradgateError(f"{path}, line {draft.line}: {error}") from None
