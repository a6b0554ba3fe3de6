"""Leaving out of held-out data whatever is also trained on.

The training data passes by in blocks. Only a 64-bit key for each held-out item is in memory.
"""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from gradgate.data.tokens.encoding import FIRST, MARK_BITS, TRAINED
from gradgate.data.tokens.examples import UNCUT, Examples, whole_examples
from gradgate.data.tokens.token_cache import scratch_file
from gradgate.formats.long_array import BLOCK, LongArray
from gradgate.oracle.spec.arrays import Array
from gradgate.progress_line import with_progress
from gradgate.tokenization.tokenizer import Tokenizer
from gradgate.training.batches.example_set import ExampleSet

SHORTEST_MATCH = 128  # tokens of a stream, since shorter runs recur by chance

_BASE = 0x9E3779B97F4A7C15  # of a polynomial hash. It is odd, and so has an inverse modulo 2^64.
_FILTER_BITS = 20
_DOING = "Looking for held-out data among the training data"

Trained = LongArray | ExampleSet


def new_examples(held_out: ExampleSet, trained: Trained, tokenizer: Tokenizer) -> Examples:
    """The held-out examples that are no trained example or document, nor its first turns."""
    reach = min(held_out.seq_len, trained.seq_len) if isinstance(trained, ExampleSet) else UNCUT
    examples = held_out.examples
    ends = _reply_ends(examples.marked, reach, tokenizer)
    replies = np.fromiter(ends, [("start", "i8"), ("key", "u8")])
    last = replies[np.diff(replies["start"], append=-1) != 0]
    known = last["start"][_found(last["key"], _keys_of(trained, reach, tokenizer))]
    kept = [~np.isin(entries["start"], known) for entries in examples.table.blocks()]
    return examples.only(np.concatenate(kept))


def new_documents(
    held_out: LongArray, trained: Trained, tokenizer: Tokenizer
) -> tuple[LongArray, int]:
    """The stream without the documents that are trained on, and their number."""
    documents = np.fromiter(_documents(held_out, tokenizer), [("stop", "i8"), ("key", "u8")])
    if documents.size < 2:
        return held_out, 0
    known = _found(documents["key"], _keys_of(trained, UNCUT, tokenizer))
    if not known.any():
        return held_out, 0
    stops = documents["stop"].copy()
    with scratch_file() as file:
        for number, ids in enumerate(held_out.blocks()):
            owners = stops.searchsorted(number * BLOCK + np.arange(ids.size), "right")
            file.write(ids[~known[owners]].astype("<u4").tobytes())
        file.flush()
        return LongArray.in_file(file, "<u4", "the held-out tokens"), int(known.sum())


def new_rows(held_out: ExampleSet, trained: Trained) -> Examples:
    """A stream's rows, without each whose tokens stand anywhere among the trained ones."""
    rows, marked = held_out.examples, held_out.examples.marked
    width = min(max(held_out.seq_len + 1, SHORTEST_MATCH), marked.size)
    powers = _powers(_BASE, BLOCK + width)
    starts = np.minimum(np.arange(len(rows)) * held_out.seq_len, marked.size - width)
    windows = (_ids(marked[start : start + width].read()) for start in map(int, starts))
    keys = np.fromiter((ids.astype(np.uint64) @ powers[:width] for ids in windows), np.uint64)

    def keys_of_all_windows() -> Iterator[Array]:
        are_marked = isinstance(trained, ExampleSet)
        tokens = trained.examples.marked if isinstance(trained, ExampleSet) else trained
        inverses, count = _powers(pow(_BASE, -1, 2**64), BLOCK), tokens.size - width + 1
        for start in range(0, count, BLOCK):
            ids = tokens[start : start + BLOCK + width - 1].read() >> (MARK_BITS * are_marked)
            sums = np.zeros(ids.size + 1, np.uint64)
            np.cumsum(ids.astype(np.uint64) * powers[: ids.size], out=sums[1:])
            yield (sums[width:] - sums[:-width]) * inverses[: ids.size - width + 1]

    return rows.only(~_found(keys, with_progress(keys_of_all_windows(), _DOING)))


def _found(keys: Array, others: Iterable[Array]) -> Array:
    """Whether each of the keys is among the others."""
    distinct, places = np.unique(keys, return_inverse=True)
    seen, possible = np.zeros(distinct.size, bool), np.zeros(2**_FILTER_BITS, bool)
    shift = np.uint64(64 - _FILTER_BITS)
    possible[distinct >> shift] = True
    for block in others:
        likely = block[possible[block >> shift]]
        at = distinct.searchsorted(likely) % distinct.size
        seen[at[distinct[at] == likely]] = True
    return seen[places]


def _keys_of(trained: Trained, reach: int, tokenizer: Tokenizer) -> Iterator[Array]:
    if isinstance(trained, ExampleSet):
        placed = _reply_ends(trained.examples.marked, reach, tokenizer)
    else:
        placed = _documents(trained, tokenizer)
    keys = (key for _, key in placed)
    while (block := np.fromiter(islice(keys, 2**14), np.uint64)).size:
        yield block


def _reply_ends(marked: LongArray, reach: int, tokenizer: Tokenizer) -> Iterator[tuple[int, int]]:
    """For each run of trained tokens, where its example starts, and the key of that up to its end.

    Each example counts as cut after `reach` tokens.
    """
    offset = 0
    for tokens in with_progress(whole_examples(marked), _DOING, marked.size):
        at, ids = np.arange(tokens.size), _ids(tokens)
        starts = np.maximum.accumulate(at * ((tokens & FIRST) > 0))
        trained = ((tokens & TRAINED) > 0) & (at - starts < reach)
        ends = np.flatnonzero(trained & ~np.append(trained[1:], False))
        for start, end in zip(starts[ends].tolist(), ends.tolist(), strict=True):
            yield offset + start, _key(ids[start : end + 1], tokenizer)
        offset += tokens.size


def _documents(tokens: LongArray, tokenizer: Tokenizer) -> Iterator[tuple[int, int]]:
    """Where each document of a stream stops, and the key of its text."""
    digest, stop = hashlib.sha256(), 0
    for number, block in enumerate(with_progress(tokens.blocks(), _DOING, tokens.size)):
        ids, start = block.astype("<u4"), 0
        for end in np.flatnonzero(ids == tokenizer.end_of_text).tolist():
            digest.update(ids[start:end].data)
            start, stop = end + 1, number * BLOCK + end + 1
            yield stop, int.from_bytes(digest.digest()[:8])
            digest = hashlib.sha256()
        digest.update(ids[start:].data)
    if stop < tokens.size:
        yield tokens.size, int.from_bytes(digest.digest()[:8])


def _key(ids: Array, tokenizer: Tokenizer) -> int:
    """A 64-bit hash of the ids without any start and end token, as `_documents` makes it."""
    start = tokenizer.start_of_text
    ids = ids[len(start) :] if start and ids[: len(start)].tolist() == start else ids
    ids = ids[:-1] if ids.size and ids[-1] == tokenizer.end_of_text else ids
    return int.from_bytes(hashlib.sha256(ids.data).digest()[:8])


def _ids(marked: Array) -> Array:
    return (marked >> MARK_BITS).astype("<u4")


def _powers(base: int, count: int) -> Array:
    """The first powers of the base, from the 0th on, modulo 2^64."""
    factors = np.full(count, base, np.uint64)
    factors[0] = 1
    return factors.cumprod()
