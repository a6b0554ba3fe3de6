"""Separate examples, packed into rows or one to a row, and the batches made of them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, islice

import numpy as np

from gradgate.data.tokens.examples import Example, Examples, cut_examples
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import IGNORED, Batch
from gradgate.training.batches.order import Span, generator, locate
from gradgate.training.batches.packing import Rows, best_fit, traded
from gradgate.training.settings import Settings

SHORTEST_PADDED_ROW = 64
SHUFFLE_SHARD = 2**14  # examples that are shuffled and packed among themselves; see `order`
NEIGHBOURS = 16  # examples that share a shard, so that one read fetches their entries

Row = Sequence[Example]


@dataclass(frozen=True, eq=False)
class ExampleSet:
    """Examples, and how they are laid out in rows and batches.

    `padded` batches come in few shapes, as the kernels want. The others hold the same examples,
    step for step, but each in a row of its own length. Rows are packed up to `pack_len` if that is
    less than `seq_len`, and a longer example is alone.
    """

    examples: Examples
    vocab_size: int
    seq_len: int
    packed: bool = False
    padded: bool = True
    pack_len: int | None = None

    @property
    def width(self) -> int:
        """The most tokens that packing puts in a row."""
        return min(self.pack_len or self.seq_len, self.seq_len)

    def cut_to(self, seq_len: int) -> "ExampleSet":
        """The same examples cut after `seq_len` tokens, which is no more than the present one."""
        examples = self.examples
        if seq_len < max(examples.totals.sizes):
            cut = cut_examples(examples.marked, seq_len, examples.name)
            examples = replace(cut, has_conversation=examples.has_conversation)
        return replace(self, examples=examples, seq_len=seq_len)

    @property
    def trained(self) -> int:
        return self.examples.totals.trained

    @property
    def rows(self) -> int:
        return sum(self._shard_sizes)

    @property
    def epoch_lengths(self) -> Mapping[int, float]:
        """How many examples of each length an epoch holds."""
        return self.examples.totals.lengths

    @property
    def epoch_examples(self) -> int:
        return round(sum(self.epoch_lengths.values()))

    def steps_per_epoch(self, settings: Settings) -> int:
        """An epoch's steps. The last may be short, so that no step mixes two epochs."""
        return math.ceil(self.rows / settings.rows_per_step)

    def largest_shape(self, settings: Settings) -> tuple[int, int]:
        longest = max(self.examples.totals.lengths)
        return self._padded_shape(settings.batch_size, longest) if self.padded else (1, longest)

    def shapes(self, batch_size: int) -> set[tuple[int, int]]:
        """Every shape of a padded batch. Packed ones have one, unless an example is longer."""
        return {self._padded_shape(batch_size, length) for length in self.examples.totals.lengths}

    def real_share(self, batch_size: int) -> float:
        """Of the positions in an epoch's packed batches, those that are not padding.

        They must all have one shape.
        """
        ((B, T),) = self.shapes(batch_size)
        inputs = sum(length * count for length, count in self.epoch_lengths.items())
        return inputs / (math.ceil(self.rows / B) * B * T)

    def batches_at(self, step: int, settings: Settings) -> list[Batch]:
        """The micro-batches of a step, counted from 1. They depend on no earlier call."""
        epoch, place = divmod(step - 1, self.steps_per_epoch(settings))
        start = place * settings.rows_per_step
        span = Span(epoch, start, min(start + settings.rows_per_step, self.rows))
        rows = sorted(self.rows_in(settings.seed, span), key=_length, reverse=True)
        return list(self._batches(rows, settings.batch_size))

    def rows_in(self, seed: int, span: Span) -> Iterator[Row]:
        for shard, part in locate(self._shard_sizes, seed, span):
            if (key := (seed, span.epoch, shard)) not in self._last_shuffled:
                self._last_shuffled.clear()
                self._last_shuffled[key] = self._shuffled(*key)
            entries, shuffled = self._last_shuffled[key]
            yield from self._read(entries, shuffled[part])

    def each_once(self, batch_size: int) -> Iterator[Batch]:
        for entries in map(self.shard, range(self._shards)):
            rows, lengths = self.rows_of(entries), entries["length"]
            rows.sort(key=lambda row: -lengths[row].sum())
            yield from self._batches(self._read(entries, rows), batch_size)

    def shard(self, number: int) -> Array:
        """The table's entries for the examples of one shuffle shard."""
        starts = range(number * NEIGHBOURS, len(self.examples), self._shards * NEIGHBOURS)
        table = self.examples.table
        return np.concatenate([table[start : start + NEIGHBOURS].read() for start in starts])

    def rows_of(self, entries: Array) -> Rows:
        if self.packed:
            return best_fit(entries["length"], self.width)
        return [[index] for index in range(entries.size)]

    @property
    def _shards(self) -> int:
        return math.ceil(len(self.examples) / SHUFFLE_SHARD)

    @cached_property
    def _shard_sizes(self) -> tuple[int, ...]:
        return tuple(len(self.rows_of(self.shard(number))) for number in range(self._shards))

    @cached_property
    def _last_shuffled(self) -> dict[tuple[int, int, int], tuple[Array, Rows]]:
        return {}

    def _shuffled(self, seed: int, epoch: int, shard: int) -> tuple[Array, Rows]:
        entries, rng = self.shard(shard), generator(seed, epoch, shard)
        rows = self.rows_of(entries)
        if self.packed:
            rows = traded(rows, entries["length"], rng)
        return entries, [rows[number] for number in rng.permutation(len(rows))]

    def _read(self, entries: Array, rows: Rows) -> Iterator[Row]:
        return ([self.examples.at(entry) for entry in entries[row]] for row in rows)

    def _batches(self, longest_first: Iterable[Row], batch_size: int) -> Iterator[Batch]:
        """Group the rows into batches, so that those of like length share one."""
        remaining = iter(longest_first)
        while rows := list(islice(remaining, batch_size)):
            if self.padded:
                yield self._batch(rows, self._padded_shape(batch_size, _length(rows[0])))
                continue
            apart = sorted(([each] for row in rows for each in row), key=_length, reverse=True)
            for length, group in groupby(apart, _length):
                alike = list(group)
                yield self._batch(alike, (len(alike), length))

    def _padded_shape(self, batch_size: int, length: int) -> tuple[int, int]:
        longest = self.seq_len
        if self.packed and length <= self.width:
            length, longest = self.examples.totals.inputs, self.width
        return min(batch_size, self.rows), min(padded_length(length), longest)

    def _batch(self, rows: Sequence[Row], shape: tuple[int, int]) -> Batch:
        """Lay out rows as a batch. Padding is a document, since LongRoPE reads their lengths."""
        input_ids, targets = np.zeros(shape, np.int32), np.full(shape, IGNORED, np.int32)
        starts, time = np.zeros(shape, np.int32), np.arange(shape[1])
        for number, row in enumerate(rows):
            at = 0
            for example in row:
                ids, trained, length = *example, example.length
                input_ids[number, at : at + length] = ids[:length]
                targets[number, at + trained - 1] = ids[trained]
                starts[number, at] = at
                at += length
            starts[number, at:] = at
        return Batch.of(
            self.vocab_size, input_ids, targets, time - np.maximum.accumulate(starts, 1)
        )


def padded_length(length: int) -> int:
    """Round a row's length up to a power of two, or to one and a half times one."""
    power = 1 << (length - 1).bit_length()
    return max(power * 3 // 4 if length <= power * 3 // 4 else power, SHORTEST_PADDED_ROW)


def _length(row: Row) -> int:
    return sum(example.length for example in row)
