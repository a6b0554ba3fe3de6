"""From rows and parts of texts to tokens. This is the work that processes share."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gradgate.data.chat import Chat, Rendering
from gradgate.data.cutting import encode_after
from gradgate.data.findings import Findings
from gradgate.data.kinds import Completion, Row
from gradgate.data.marking import encode_marked
from gradgate.data.messages import without_copies
from gradgate.formats.row import at_line, place
from gradgate.tokenizer import Tokenizer
from oracle.spec.arrays import Array
from oracle.spec.errors import GradgateError

# In an example, a token is "marked": its id is shifted left, to make room for two flags.
MARK_BITS = 2
TRAINED = 0b01
FIRST = 0b10  # of its example


class Passage(NamedTuple):
    """A row, or a part of a plain text."""

    number: int  # of its file
    path: Path
    line: int
    row: Row
    context: str | None = None  # the text just before it; only a plain text's parts have one
    ends: bool = True  # whether a separator follows it in a stream


@dataclass(frozen=True)
class Encoder:
    """It makes marked examples with a `chat`, and a stream without. `day` is a template's today."""

    tokenizer: Tokenizer
    chat: Chat | None = None
    day: datetime | None = None

    @property
    def dtype(self) -> np.dtype:
        """The narrowest that holds every token."""
        shift = MARK_BITS if self.chat else 0
        return np.min_scalar_type((self.tokenizer.vocab_size << shift) - 1)

    def __call__(self, passages: Sequence[Passage]) -> tuple[Array, Findings]:
        findings, parts = Findings(), []
        for passage in passages:
            self._count_spellings(passage, findings)
            if self.chat:
                parts.append(self._example(passage, self.chat, findings))
            else:
                parts += self._stream(passage)
        return np.concatenate(parts).astype(self.dtype), findings

    def separator(self) -> Array:
        end = self.tokenizer.end_of_text
        return self.tokenizer.encode("\n\n") if end is None else np.array([end], np.int32)

    def _stream(self, passage: Passage) -> list[Array]:
        assert isinstance(passage.row, str)
        try:
            ids = encode_after(passage.context or "", passage.row, self.tokenizer)
        except GradgateError as error:
            raise _blamed(passage, error) from None
        return [ids, self.separator()] if passage.ends else [ids]

    def _example(self, passage: Passage, chat: Chat, findings: Findings) -> Array:
        row, is_bare = passage.row, True  # no template puts in the start and end tokens
        if isinstance(row, str):
            rendering = Rendering(row, [(0, len(row))])
        elif isinstance(row, Completion) and not chat.is_own:
            prompt, completion = (message["content"] for message in row.messages)
            rendering = Rendering(prompt + completion, [(len(prompt), len(prompt + completion))])
        else:
            if self.day:
                row = replace(row, variables={"strftime_now": self.day.strftime, **row.variables})
            with at_line(passage.path, passage.line):
                rendering, is_bare = chat.render(row), False
        findings.has_conversation |= not is_bare
        for remark in rendering.remarks:
            findings.remarks.add(remark, (passage.number, passage.line))
        try:
            ids, is_trained = encode_marked(rendering, self.tokenizer)
        except GradgateError as error:
            raise _blamed(passage, error) from None
        if is_bare:
            ids, is_trained = _framed(ids, is_trained, self.tokenizer)
        return mark(ids, is_trained)

    def _count_spellings(self, passage: Passage, findings: Findings) -> None:
        """Note where the data spells out a special token."""
        for text in strings_in(passage.row):
            line, at = passage.line, 0
            for found in self._special.finditer(text):
                if passage.context is not None:
                    line, at = line + text.count("\n", at, found.start()), found.start()
                findings.spellings.add(found[0], (passage.number, line))

    @cached_property
    def _special(self) -> re.Pattern[str]:
        longest_first = sorted(filter(None, self.tokenizer.special), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def mark(ids: Array, is_trained: Array) -> Array:
    """One example's marked tokens. An empty one gets a token, to be counted when it is dropped."""
    if not ids.size:
        return np.array([FIRST], np.int64)
    marked = (ids.astype(np.int64) << MARK_BITS) | is_trained
    marked[0] = (marked[0] & ~TRAINED) | FIRST  # nothing predicts it
    return marked


def strings_in(row: Row) -> Iterator[str]:
    """Every string among its values, however deep."""
    left: list[object] = [row]
    if not isinstance(row, str):
        left = [[*map(without_copies, row.messages)], row.tools, row.variables]
    while left:
        value = left.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, list | dict):
            left += value.values() if isinstance(value, dict) else value


def _framed(ids: Array, is_trained: Array, tokenizer: Tokenizer) -> tuple[Array, Array]:
    """Add the start and end tokens, unless the text has spelled them out."""
    start = tokenizer.start_of_text
    if ids[: len(start)].tolist() == start:
        start = []
    end = [] if tokenizer.end_of_text is None else [tokenizer.end_of_text]
    if ids[-1:].tolist() == end:
        end = []
    return (
        np.concatenate([np.array(start, np.int32), ids, np.array(end, np.int32)]),
        np.concatenate([np.zeros(len(start), bool), is_trained, np.ones(len(end), bool)]),
    )


def _blamed(passage: Passage, error: GradgateError) -> GradgateError:
    is_row = passage.context is None
    where = place(passage.path, passage.line) if is_row else passage.path
    return GradgateError(f"{where}: {error}")
