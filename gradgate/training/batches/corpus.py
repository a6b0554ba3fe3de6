"""Training text as one stream of tokens, and the batches cut from it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from pathlib import Path

import numpy as np

from gradgate.data.rows.files import kind_of
from gradgate.data.tokens.encoding import Encoder
from gradgate.data.tokens.tokenising import tokenise
from gradgate.formats.datasets.binidx import read_binidx
from gradgate.formats.long_array import LongArray
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import IGNORED, Batch
from gradgate.oracle.spec.errors import GradgateError
from gradgate.tokenization.tokenizer import Tokenizer
from gradgate.training.batches.order import CACHED, Span, generator, locate, spans
from gradgate.training.settings import Settings

HELD_OUT_SHARE = 0.05
HELD_OUT_AT_MOST = 65536
SHUFFLE_SHARD = 2**16  # rows that are shuffled among themselves; see `order`


def read_stream(
    files: Sequence[Path],
    tokenizer: Tokenizer,
    vocab_size: int,
    columns: Mapping[str, str] | None = None,
    skip_bad_rows: bool = False,
    checks_tokenizer: bool = True,
) -> LongArray:
    """Read the files as one stream, with a separator after each row and each of several texts.

    No files means Python's manual.
    """
    if not files:
        return LongArray.of(tokenizer.encode(_python_manual()))
    parts, known = [], tokenizer.vocab_size if checks_tokenizer else vocab_size
    for are_tokens, alike in groupby(files, lambda path: kind_of(path) == "tokens"):
        if are_tokens:
            parts += [read_binidx(path, vocab_size, known) for path in alike]
        else:
            encoder, separates = Encoder(tokenizer), len(files) > 1
            parts.append(tokenise([*alike], encoder, columns, separates, skip_bad_rows)[0])
    return LongArray.joined(parts)


def usual_tail(tokens: int) -> int:
    """How many of a stream's tokens are held out by default."""
    return min(int(HELD_OUT_SHARE * tokens), HELD_OUT_AT_MOST)


@dataclass(frozen=True)
class Corpus:
    """A stream of tokens, split into a part to train on and a tail that is never trained on."""

    training: LongArray
    held_out: LongArray
    vocab_size: int

    @classmethod
    def split(
        cls, tokens: LongArray, held_out: int, vocab_size: int, seq_len: int, name: str = "The data"
    ) -> "Corpus":
        """Hold out the last `held_out` tokens. `name` is the data's, for messages."""
        cut = max(tokens.size - held_out, 0)
        if cut <= seq_len:
            raise GradgateError(
                f"{name} has {cut:,} tokens to train on after holding out "
                f"{tokens.size - cut:,}, too few for --seq-len {seq_len}; add text or lower it."
            )
        return cls(tokens[:cut], tokens[cut:], vocab_size)

    def rows_per_epoch(self, seq_len: int) -> int:
        return self.training.size // seq_len

    def steps_per_epoch(self, settings: Settings) -> float:
        return self.rows_per_epoch(settings.seq_len) / settings.rows_per_step

    def largest_shape(self, settings: Settings) -> tuple[int, int]:
        return settings.batch_size, settings.seq_len

    def batches_at(self, step: int, settings: Settings) -> list[Batch]:
        """The micro-batches of a step, counted from 1. They depend on no earlier call."""
        T, rows = settings.seq_len, self.rows_per_epoch(settings.seq_len)
        first, last = (step - 1) * settings.rows_per_step, step * settings.rows_per_step
        windows = np.stack(
            [
                row
                for span in spans(first, last, rows)
                for row in self.rows_in(settings.seed, span, T)
            ]
        )
        return [
            Batch.of(self.vocab_size, part[:, :-1], part[:, 1:])
            for part in np.split(windows, settings.micro_batches)
        ]

    def rows_in(self, seed: int, span: Span, seq_len: int) -> Iterator[Array]:
        """Yield each row's tokens, and the one after them."""
        rows, ring = self.rows_per_epoch(seq_len), LongArray.joined([self.training] * 2)
        for shard, part in locate(_shard_sizes(rows), seed, span):
            starts = _row_starts(seed, span.epoch, shard, rows, seq_len)[part] % self.training.size
            yield from (ring.between(start, start + seq_len + 1) for start in starts.tolist())

    def held_out_batches(self, settings: Settings) -> Iterator[Batch]:
        """The tail in order, padded to the training batches' shape with ignored targets."""
        shape = (settings.batch_size, settings.seq_len)
        size = settings.batch_size * settings.seq_len
        for start in range(0, self.held_out.size - 1, size):
            piece = self.held_out[start : start + size + 1].read().astype(np.int32)
            padding = (0, size + 1 - piece.size)
            input_ids = np.pad(piece[:-1], padding)
            targets = np.pad(piece[1:], padding, constant_values=IGNORED)
            time, end = np.arange(size), piece.size - 1
            # The padding is a document, or it would add to the last one's length.
            positions = np.minimum(time % settings.seq_len, np.where(time < end, size, time - end))
            arrays = (x.reshape(shape) for x in (input_ids, targets, positions))
            yield Batch.of(self.vocab_size, *arrays)


@lru_cache(CACHED)
def _shard_sizes(rows: int) -> tuple[int, ...]:
    shards = math.ceil(rows / SHUFFLE_SHARD)
    return tuple(len(range(shard, rows, shards)) for shard in range(shards))


@lru_cache(CACHED)
def _row_starts(seed: int, epoch: int, shard: int, rows: int, seq_len: int) -> Array:
    """A shard's shuffled row offsets. Each epoch cuts the stream, as a ring, at new places."""
    rng = generator(seed, epoch)
    offset = rng.integers(rows * seq_len)  # the same for every shard
    if shard:
        rng = generator(seed, epoch, shard)
    return offset + seq_len * rng.permutation(np.arange(shard, rows, len(_shard_sizes(rows))))


def _python_manual() -> str:
    """Python's manual without its rules and padding, which a small model would never end."""
    from pydoc_data.topics import topics

    # Some topics repeat others, and a repeat in the held-out tail would flatter the model.
    lines = "\n".join(dict.fromkeys(topics.values())).splitlines()
    kept = (line for line in lines if not line or any(map(str.isalpha, line)))
    return "".join(" ".join(line.split()) + "\n" for line in kept)
