"""Tokenising files of text or rows into the cache, streamed and on all cores."""

import hashlib
import json
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

from gradgate.data.rows.files import kind_of
from gradgate.data.rows.kinds import Row
from gradgate.data.rows.reading import read_rows, rows_or_errors
from gradgate.data.rows.sniffing import FIRST_KEY
from gradgate.data.rows.token_ids import TokenIds
from gradgate.data.tokens.bad_rows import SkippedRows
from gradgate.data.tokens.cutting import PART, parts_of
from gradgate.data.tokens.encoding import Encoder, Passage, encode_job, strings_in
from gradgate.data.tokens.findings import BadRow, Findings
from gradgate.data.tokens.token_cache import find_entry, write_entry
from gradgate.data.tokens.workers import in_order
from gradgate.files import stamp, trying_to
from gradgate.formats.compression import suffix_of
from gradgate.formats.long_array import LongArray
from gradgate.formats.row import RowError
from gradgate.formats.text import BLOCK, text_pieces
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.progress_line import with_progress
from gradgate.tokenization.tokenizer import Tokenizer

_LIBRARIES = ("ahocorasick-rs", "jinja2", "rwkv", "tokenizers")
_ROW_COST = 64  # in characters, so that a job of tiny rows is small too


class ConversationError(GradgateError):
    """The error for a conversation or token ids among rows that are read as a token stream."""

    def __init__(self, path: Path, row: Row) -> None:
        self.path = path
        self.held = "rows of token ids" if isinstance(row, TokenIds) else "conversations"
        super().__init__(f"{path} holds {self.held}, not only text.")


def tokenise(
    files: Sequence[Path],
    encoder: Encoder,
    columns: Mapping[str, str] | None,
    separates: bool = False,
    skip_bad_rows: bool = False,
) -> tuple[LongArray, bool]:
    """The files' tokens, and whether a chat template rendered any of them.

    With `separates`, a plain text ends in the separator, as a row always does. With
    `skip_bad_rows`, a warning counts and lists the bad rows, and otherwise the first is an error.
    The warnings are cached with the tokens, so every reading gives them.
    """
    stamps = [stamp(path) for path in files]
    inputs = (encoder.chat or encoder.tokenizer).fingerprint, encoder.day, columns, separates
    key = _key(files, sum(size for size, _ in stamps), (*inputs, encoder.system, skip_bad_rows))
    skipped = SkippedRows(key, files)
    notes: dict[str, Any] = {"warnings": []}  # without names, since files may be renamed

    def note(number: int, message: str) -> None:
        notes["warnings"].append([number, message.split(str(files[number]), 1)])

    def passages() -> Generator[Passage | BadRow, None, None]:
        for number, path in enumerate(files):
            with warnings.catch_warnings(record=True, action="always") as caught:
                if kind_of(path) == "text":
                    yield from _parts(number, path, encoder.tokenizer, separates)
                else:
                    yield from _rows(number, path, columns, not encoder.chat, skip_bad_rows)
            for warning in caught or ():
                if warning.category is UserWarning:
                    note(number, str(warning.message))

    def tokens() -> Generator[Array, None, None]:
        findings, count = Findings(), 0
        with closing(passages()) as all_passages:
            results = skipped.taken_from(
                in_order(partial(encode_job, encoder, skip_bad_rows), _jobs(all_passages))
            )
            for block in with_progress(
                findings.taken_from(results), f"Tokenising {name_of(files)}"
            ):
                count += block.size
                yield block
        if not count and (skipped.count or notes["warnings"]):
            reasons = [str(files[number]).join(words) for number, words in notes["warnings"][:3]]
            reasons += [skipped.one_line()] if skipped.count else []
            raise GradgateError(" ".join([f"No row of {name_of(files)} is left.", *reasons]))
        for path, before in zip(files, stamps, strict=True):
            if stamp(path) != before:
                raise GradgateError(f"{path} changed while it was being read; try again.")
        for warning in findings.warnings(files):
            note(*warning)
        notes["has_conversation"] = findings.has_conversation
        notes["skipped"] = skipped.count, skipped.first

    entry = find_entry(key, encoder.dtype)
    if not (entry and skipped.recall(*entry.notes["skipped"])):
        with closing(tokens()) as blocks:
            entry = write_entry(key, encoder.dtype, blocks, notes)
    _warn(entry.notes["warnings"], files)
    if skipped.count:
        warnings.warn(skipped.summary(), stacklevel=2)
    return entry.tokens, entry.notes["has_conversation"]


def name_of(files: Sequence[Path]) -> str:
    """What messages call the files, as a singular. No files means Python's manual."""
    if len(files) < 2:
        return str(files[0]) if files else "Python's manual"
    return f"the set of {len(files):,} files from {files[0]} on"


def _warn(noted: Iterable[tuple[int, list[str]]], files: Sequence[Path]) -> None:
    """Give the cached warnings once each. One is a file's number and the text around its name."""
    alike: dict[tuple[str, ...], list[int]] = {}
    for number, around in noted:
        alike.setdefault(tuple(around), []).append(number)
    for words, (first, *others) in alike.items():
        more = f" The same goes for {len(others):,} more of the files." if others else ""
        warnings.warn(str(files[first]).join(words) + more, stacklevel=3)


def _parts(number: int, path: Path, tokenizer: Tokenizer, ends: bool) -> Iterator[Passage]:
    line = 1
    for context, text in parts_of(text_pieces(path), tokenizer, path):
        if not context and FIRST_KEY.match(text):
            warnings.warn(
                f"{path} is read as plain text; to have its rows read, end its name in .jsonl.",
                stacklevel=2,
            )
        yield Passage(number, path, line, text, context, ends=False)
        line += text.count("\n")
    if ends:
        yield Passage(number, path, line, "", "")


def _rows(
    number: int, path: Path, columns: Mapping[str, str] | None, only_text: bool, skips: bool
) -> Iterator[Passage | BadRow]:
    for line, row in (rows_or_errors if skips else read_rows)(path, columns):
        if isinstance(row, RowError):
            yield BadRow(number, line, str(row))
        elif only_text and not isinstance(row, str):
            raise ConversationError(path, row)
        else:
            yield Passage(number, path, line, row)


def _jobs(passages: Iterable[Passage | BadRow]) -> Iterator[list[Passage | BadRow]]:
    """Group passages into jobs. Bad rows go along, to be listed in order with the Encoder's."""
    job, size = [], 0
    for passage in passages:
        job.append(passage)
        row = passage.row if isinstance(passage, Passage) else passage.cause
        length = row.ids.size if isinstance(row, TokenIds) else sum(map(len, strings_in(row)))
        if (size := size + _ROW_COST + length) >= PART:
            yield job
            job, size = [], 0
    if job:
        yield job


def _key(files: Sequence[Path], total: int, inputs: object) -> str:
    """The cache's key. Of a file's name only the suffix counts, since it says how it is read."""

    def content() -> Iterator[bytes]:
        for path in files:
            with trying_to(f"read {path}"), path.open("rb") as file:
                yield ascii([suffix_of(path), path.stat().st_size]).encode()
                yield from iter(lambda: file.read(BLOCK), b"")

    digest = hashlib.sha256(json.dumps([_code(), inputs], default=str, sort_keys=True).encode())
    for block in with_progress(content(), f"Reading {name_of(files)}", total):
        digest.update(block)
    return digest.hexdigest()[:32]


@cache
def _code() -> list[str]:
    """The digest of gradgate's source, and the versions of the libraries that make the tokens."""
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    digest = hashlib.sha256(b"\0".join(path.read_bytes() for path in sources))
    return [digest.hexdigest(), *map(metadata.version, _LIBRARIES)]
