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

# An example's token is its id above two bits: whether it is trained, and whether it is the first.
TRAINED, FIRST, MARK_BITS = 1, 2, 2


class Passage(NamedTuple):
    """A row, or a part of a plain text."""

    number: int  # of its file
    path: Path
    line: int
    row: Row
    context: str | None = None  # only a plain text's parts have one
    ends: bool = True  # whether a separator follows it in a stream


@dataclass(frozen=True)
class Encoder:
    """It makes marked examples with a `chat`, and a stream without. `day` is a template's today."""

    tokenizer: Tokenizer
    chat: Chat | None = None
    day: datetime | None = None

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type((self.tokenizer.vocab_size << MARK_BITS * bool(self.chat)) - 1)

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
            pair = encode_marked(rendering, self.tokenizer)
        except GradgateError as error:
            raise _blamed(passage, error) from None
        return mark(*(_framed(*pair, self.tokenizer) if is_bare else pair))

    def _count_spellings(self, passage: Passage, findings: Findings) -> None:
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
    """An empty example gets a token, so that it is counted when it is dropped."""
    marked = ids.astype(np.int64) << MARK_BITS | is_trained if ids.size else np.zeros(1, np.int64)
    marked[0] = marked[0] & ~TRAINED | FIRST
    return marked


def strings_in(row: Row) -> Iterator[str]:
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
    start, end = tokenizer.start_of_text, [tokenizer.end_of_text]
    start = [] if ids[: len(start)].tolist() == start else start
    end = [] if end in ([None], ids[-1:].tolist()) else end
    return (
        np.concatenate([np.array(start, np.int32), ids, np.array(end, np.int32)]),
        np.concatenate([np.zeros(len(start), bool), is_trained, np.ones(len(end), bool)]),
    )


def _blamed(passage: Passage, error: GradgateError) -> GradgateError:
    is_row = passage.context is None
    return GradgateError(
        f"{place(passage.path, passage.line) if is_row else passage.path}: {error}"
    )
