"""Encoding rows and parts of texts to tokens, which is what the worker processes do."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gradgate.data.chat.chat import Chat, Rendering, UnusableTemplateError
from gradgate.data.chat.loss_mask import encode_with_mask
from gradgate.data.chat.replies import any_of
from gradgate.data.rows.kinds import Completion, Row, with_system
from gradgate.data.rows.messages import Conversation, without_copies
from gradgate.data.rows.token_ids import TokenIds
from gradgate.data.tokens.cutting import encode_after
from gradgate.data.tokens.findings import BadRow, Findings
from gradgate.formats.row import RowError, place, refusal
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.tokenization.tokenizer import Tokenizer

# In an example, a token is "marked": its id is shifted left, to make room for two flags.
MARK_BITS = 2
TRAINED = 0b01
FIRST = 0b10  # of its example
# No first token is trained, so in the cache both flags mark a row's second or later example.
LATER = FIRST | TRAINED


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
    """An encoder of passages: to marked examples with a `chat`, or else to a token stream.

    `day` is the date that the template takes for today, and `system` the default system prompt.
    """

    tokenizer: Tokenizer
    chat: Chat | None = None
    day: datetime | None = None
    system: str | None = None

    @property
    def dtype(self) -> np.dtype:
        """The narrowest integer type that holds every token."""
        shift = MARK_BITS if self.chat else 0
        return np.min_scalar_type((self.tokenizer.vocab_size << shift) - 1)

    def __call__(self, passage: Passage, findings: Findings) -> Array:
        """Encode the passage and add to `findings`. A bad row raises a RowError and adds none."""
        if self.chat:
            parts = self._examples(passage, self.chat, findings)
            for later in parts[1:]:
                later[0] |= LATER
        else:
            parts = self._stream(passage, findings)
        return np.concatenate(parts).astype(self.dtype)

    def separator(self) -> Array:
        end = self.tokenizer.end_of_text
        return self.tokenizer.encode("\n\n") if end is None else np.array([end], np.int32)

    def _stream(self, passage: Passage, findings: Findings) -> list[Array]:
        assert isinstance(passage.row, str)
        with _blamed(passage):
            ids = encode_after(passage.context or "", passage.row, self.tokenizer)
        self._count_spellings(passage, findings)
        last = _last_token(passage.row, ids, self.tokenizer)
        has_end = last is not None and last == self.tokenizer.end_of_text
        return [ids, self.separator()] if passage.ends and not has_end else [ids]

    def _examples(self, passage: Passage, chat: Chat, findings: Findings) -> list[Array]:
        row = passage.row
        if isinstance(row, str):
            return [self._bare_example(passage, "", row, chat, findings)]
        if isinstance(row, TokenIds):
            return [mark(*example) for example in row.examples(self.tokenizer.vocab_size)]
        row = with_system(row, self.system)
        if isinstance(row, Completion) and not chat.is_own:
            prompt, completion = (message["content"] for message in row.messages)
            return [self._bare_example(passage, prompt, completion, chat, findings)]
        renderings = chat.render(row, self.day)
        with _blamed(passage):
            examples = [mark(*encode_with_mask(each, self.tokenizer)) for each in renderings]
        findings.has_conversation = True
        for remark in dict.fromkeys(remark for each in renderings for remark in each.remarks):
            findings.remarks.add(remark, (passage.number, passage.line))
        return examples

    def _bare_example(
        self, passage: Passage, context: str, text: str, chat: Chat, findings: Findings
    ) -> Array:
        """Encode `context` and the trained `text` without a template, between BOS and EOS."""
        whole, tokenizer = context + text, self.tokenizer
        rendering = Rendering(whole, [(len(context), len(whole))])
        with _blamed(passage):
            ids, is_trained = encode_with_mask(rendering, tokenizer)
        self._count_spellings(passage, findings)
        start = [] if _has_start(whole, ids, tokenizer) else tokenizer.start_of_text
        end = [] if tokenizer.end_of_text is None else [tokenizer.end_of_text]
        if _ends_a_reply(_last_token(whole, ids, tokenizer), chat, tokenizer):
            end = []
        return mark(
            np.concatenate([np.array(start, np.int32), ids, np.array(end, np.int32)]),
            np.concatenate([np.zeros(len(start), bool), is_trained, np.ones(len(end), bool)]),
        )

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
        return re.compile(any_of(self.tokenizer.special))


def encode_job(
    encoder: Encoder, skips_bad_rows: bool, job: Sequence[Passage | BadRow]
) -> tuple[Array, Findings]:
    """Encode one worker's job. A bad row is either listed in the findings or an error."""
    parts, findings = [np.empty(0, encoder.dtype)], Findings()
    for item in job:
        if isinstance(item, BadRow):
            findings.bad_rows.append(item)
            continue
        try:
            parts.append(encoder(item, findings))
        except UnusableTemplateError as problem:
            raise GradgateError(f"{place(item.path, item.line)}: {problem}.") from None
        except RowError as problem:
            if not skips_bad_rows:
                raise refusal(item.path, item.line, problem) from None
            findings.bad_rows.append(BadRow(item.number, item.line, str(problem)))
    return np.concatenate(parts), findings


def mark(ids: Array, is_trained: Array) -> Array:
    """Pack one example's ids and flags. An empty one gets a token, to be counted as dropped."""
    if not ids.size:
        return np.array([FIRST], np.int64)
    marked = (ids.astype(np.int64) << MARK_BITS) | is_trained
    marked[0] = (marked[0] & ~TRAINED) | FIRST  # nothing predicts it
    return marked


def strings_in(row: Row) -> Iterator[str]:
    """Yield every string among the row's values, however deep."""
    left: list[object] = [row]
    if isinstance(row, Conversation):
        left = [[*map(without_copies, row.messages)], row.tools, row.variables]
    while left:
        value = left.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, list | dict):
            left += value.values() if isinstance(value, dict) else value


def _has_start(text: str, ids: Array, tokenizer: Tokenizer) -> bool:
    """Whether the text spells the start token itself, perhaps after white space."""
    start = tokenizer.start_of_text
    is_spelt = text.lstrip().startswith("".join(tokenizer.spell(start)) or " ")
    return is_spelt or ids[: len(start)].tolist() == start


def _last_token(text: str, ids: Array, tokenizer: Tokenizer) -> int | None:
    """The last token, or the special one before trailing white space, as templates leave it."""
    if text[-1:].isspace():
        text = text.rstrip()
        spelt = [token for token in tokenizer.special if text.endswith(token)]
        if spelt:
            return tokenizer.special[max(spelt, key=len)]
    return int(ids[-1]) if ids.size else None


def _ends_a_reply(token: int | None, chat: Chat, tokenizer: Tokenizer) -> bool:
    if token in tokenizer.stop_ids:
        return True
    with suppress(GradgateError):  # a broken template does not stop training on plain text
        return token in tokenizer.special.values() and token in chat.stop_ids
    return False


@contextmanager
def _blamed(passage: Passage) -> Iterator[None]:
    """Report the tokenizer's error as that of the row, or of the plain text's file."""
    try:
        yield
    except GradgateError as error:
        if passage.context is None:
            raise RowError(str(error).removesuffix(".")) from None
        raise GradgateError(f"{passage.path}: {error}") from None
