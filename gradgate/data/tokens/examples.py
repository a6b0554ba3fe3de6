"""Examples: token ids, and the positions among them that are trained. They stay on the disk."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, overload

import numpy as np

from gradgate.data.chat.chat import Chat
from gradgate.data.tokens.encoding import FIRST, LATER, MARK_BITS, TRAINED, Encoder
from gradgate.data.tokens.token_cache import scratch_file
from gradgate.data.tokens.tokenising import name_of, tokenise
from gradgate.formats.long_array import BLOCK, LongArray
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.progress_line import with_progress
from gradgate.tokenization.tokenizer import Tokenizer

# Where an example starts among the tokens, how many it has, its `length`, and how many are trained.
ENTRY = np.dtype([("start", "i8"), ("size", "i4"), ("length", "i4"), ("trained", "i4")])
UNCUT = 2**31 - 1  # as a `seq_len`


class Example(NamedTuple):
    input_ids: Array  # int32
    trained: Array  # positions in input_ids; never 0, which nothing predicts

    @property
    def length(self) -> int:
        """The number of input tokens that it needs: those before the last trained one."""
        return int(self.trained.max(initial=1))


class Totals(NamedTuple):
    tokens: int
    inputs: int  # the sum of the lengths
    trained: int
    sizes: set[int]
    lengths: Counter[int]  # how many examples have each


@dataclass(frozen=True, eq=False)
class Examples(Sequence[Example]):
    """A sequence of examples on the disk. A slice's counts and digest are still the whole's."""

    marked: LongArray  # all tokens, with the flags of encoding.py
    table: LongArray  # an ENTRY for each example
    digest: str
    name: str  # the data's, for messages
    dropped: int = 0  # rows in which no trained token was left
    truncated: int = 0  # examples that lost some of theirs
    has_conversation: bool = False
    row_starts: LongArray | None = None  # as read from files: whether each token starts a row

    def __len__(self) -> int:
        return self.table.size

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> "Examples": ...
    def __getitem__(self, index: int | slice) -> "Example | Examples":
        if isinstance(index, slice):
            return replace(self, table=self.table[index])
        number = range(len(self))[index]  # negative, or out of range, as in any sequence
        [entry] = self.table.between(number, number + 1)
        return self.at(entry)

    def at(self, entry: np.void) -> Example:
        start = int(entry["start"])
        tokens = self.marked[start : start + int(entry["size"])].read()
        trained = np.flatnonzero(tokens[1:] & TRAINED) + 1
        return Example((tokens >> MARK_BITS).astype(np.int32), trained)

    def only(self, kept: Array) -> "Examples":
        """The examples for which the mask `kept` is true."""
        if kept.all():
            return self
        with scratch_file() as file:
            for number, entries in enumerate(self.table.blocks()):
                file.write(entries[kept[number * BLOCK :][:BLOCK]].tobytes())
            file.flush()
            table = LongArray.in_file(file, ENTRY, "the table of examples")
        digest = hashlib.sha256(self.digest.encode() + kept.tobytes()).hexdigest()
        return replace(self, table=table, digest=digest)

    @cached_property
    def totals(self) -> Totals:
        sums, sizes, lengths = np.zeros(3, np.int64), set(), Counter[int]()
        for entries in self.table.blocks():
            sums += [entries[field].sum() for field in ("size", "length", "trained")]
            sizes.update(np.unique(entries["size"]).tolist())
            found, times = np.unique(entries["length"], return_counts=True)
            lengths.update(dict(zip(found.tolist(), times.tolist(), strict=True)))
        tokens, inputs, trained = sums.tolist()
        return Totals(tokens, inputs, trained, sizes, lengths)


def read_examples(
    files: Sequence[Path],
    tokenizer: Tokenizer,
    chat: Chat,
    seq_len: int,
    columns: Mapping[str, str] | None = None,
    day: datetime | None = None,
    skip_bad_rows: bool = False,
    system: str | None = None,
) -> Examples:
    """Tokenise the files into an example for each row, cut to `seq_len` tokens."""
    encoder = Encoder(tokenizer, chat, day, system)
    cached, has_conversation = tokenise(files, encoder, columns, skip_bad_rows=skip_bad_rows)

    def marked(start: int, stop: int) -> Array:
        tokens = cached.between(start, stop)
        return tokens ^ (tokens & LATER == LATER)  # which clears TRAINED

    def row_starts(start: int, stop: int) -> Array:
        return cached.between(start, stop) & LATER == FIRST

    examples = cut_examples(LongArray(cached.size, marked), seq_len, name_of(files))
    starts = LongArray(cached.size, row_starts)
    return replace(examples, has_conversation=has_conversation, row_starts=starts)


def cut_examples(marked: LongArray, seq_len: int, name: str) -> Examples:
    """Index marked tokens as examples of at most `seq_len`. `name` is the data's, for messages."""
    digest = hashlib.sha256()
    offset = dropped = truncated = 0
    earliest = marked.size  # of the places within an example at which training would start
    with scratch_file() as file:
        for tokens in with_progress(whole_examples(marked), f"Counting {name}", marked.size):
            starts = np.flatnonzero(tokens & FIRST)
            sizes = np.diff(starts, append=tokens.size)
            places = np.arange(tokens.size) - starts.repeat(sizes)  # each token's, in its example
            wanted = (tokens & TRAINED) > 0
            trained = wanted & (places < seq_len)
            entries = np.empty(starts.size, ENTRY)
            entries["start"], entries["size"] = offset + starts, np.minimum(sizes, seq_len)
            entries["length"] = np.maximum.reduceat(places * trained, starts)
            entries["trained"] = np.add.reduceat(trained, starts)
            kept = entries["trained"] > 0

            file.write(entries[kept].tobytes())
            # Only the tokens up to an example's last trained one have a say in a run.
            used = places <= np.where(kept, entries["length"], -1).repeat(sizes)
            digest.update(tokens[used].astype("<u4").tobytes())
            offset += tokens.size
            dropped += int(np.sum(~kept))
            truncated += int(np.sum(kept & (np.add.reduceat(wanted, starts) > entries["trained"])))
            earliest = int(places[wanted].min(initial=earliest))
        file.flush()
        table = LongArray.in_file(file, ENTRY, "the table of examples")

    if table.size:
        return Examples(marked, table, digest.hexdigest(), name, dropped, truncated)
    if earliest < marked.size:
        raise GradgateError(
            f"--seq-len {seq_len} cuts off every reply in {name}, since the earliest starts at "
            f"token {earliest + 1:,}; raise it."
        )
    raise GradgateError(f"The tokenizer finds no token to train on in {name}; is it the model's?")


def cut_stream(tokens: LongArray, seq_len: int, name: str) -> Examples:
    """Cut a stream into examples that overlap by a token, so all but the first are targets."""
    if tokens.size < 2:
        raise GradgateError(f"{name} has fewer than two tokens, so nothing to predict.")

    def marked(start: int, stop: int) -> Array:
        return (tokens.between(start, stop).astype(np.int64) << MARK_BITS) | TRAINED

    def entries(start: int, stop: int) -> Array:
        part = np.empty(stop - start, ENTRY)
        part["start"] = np.arange(start, stop) * seq_len
        part["length"] = part["trained"] = np.minimum(tokens.size - 1 - part["start"], seq_len)
        part["size"] = part["length"] + 1
        return part

    table = LongArray(-(-(tokens.size - 1) // seq_len), entries)
    return Examples(LongArray(tokens.size, marked), table, tokens.digest("<u4"), name)


def whole_examples(marked: LongArray) -> Iterator[Array]:
    """Yield the tokens in blocks, each of which ends where an example does."""
    held: list[Array] = []
    for block in marked.blocks():
        if held and (starts := np.flatnonzero(block & FIRST)).size:
            yield np.concatenate([*held, block[: starts[-1]]])
            held = [block[starts[-1] :]]
        else:
            held.append(block)
    yield np.concatenate(held)
