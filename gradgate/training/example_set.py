"""Separate examples, one to a row, and the batches made of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

import numpy as np

from gradgate.data.examples import Example
from gradgate.training.settings import Settings
from oracle.spec.arrays import Array
from oracle.spec.batch import IGNORED, Batch

SHORTEST_PADDED_ROW = 64


@dataclass(frozen=True)
class ExampleSet:
    """`padded` batches come in few shapes, as the kernels want. The others hold no padding."""

    examples: Sequence[Example]
    vocab_size: int
    seq_len: int
    dropped: int = 0
    truncated: int = 0
    padded: bool = True

    @property
    def trained(self) -> int:
        return sum(example.trained.size for example in self.examples)

    def steps_per_epoch(self, settings: Settings) -> int:
        """The last may be short, so that no step holds examples of two epochs."""
        return -(-len(self.examples) // settings.rows_per_step)

    def largest_shape(self, settings: Settings) -> tuple[int, int]:
        longest = max(map(_length, self.examples))
        return self._padded_shape(settings.batch_size, longest) if self.padded else (1, longest)

    def shapes(self, batch_size: int) -> set[tuple[int, int]]:
        """All that a padded batch can have."""
        lengths = set(map(_length, self.examples))
        return {self._padded_shape(batch_size, length) for length in lengths}

    def batches_at(self, step: int, settings: Settings) -> list[Batch]:
        """The micro-batches of a step, counted from 1. No earlier call has any say in them."""
        epoch, place = divmod(step - 1, self.steps_per_epoch(settings))
        order = _shuffled(settings.seed, epoch, len(self.examples))
        chosen = order[place * settings.rows_per_step :][: settings.rows_per_step]
        return list(self._batches((self.examples[i] for i in chosen), settings.batch_size))

    def each_once(self, batch_size: int) -> Iterator[Batch]:
        return self._batches(self.examples, batch_size)

    def _batches(self, examples: Iterable[Example], batch_size: int) -> Iterator[Batch]:
        """Examples of like length share a batch."""
        ordered = sorted(examples, key=_length, reverse=True)
        for start in range(0, len(ordered), batch_size):
            rows = ordered[start : start + batch_size]
            if self.padded:
                yield self._batch(rows, self._padded_shape(batch_size, _length(rows[0])))
                continue
            for length, group in groupby(rows, _length):
                alike = list(group)
                yield self._batch(alike, (len(alike), length))

    def _padded_shape(self, batch_size: int, length: int) -> tuple[int, int]:
        """Rows are a power of two long, or half as much again."""
        power = 1 << (length - 1).bit_length()
        bucket = power * 3 // 4 if length <= power * 3 // 4 else power
        rows = min(batch_size, len(self.examples))
        return rows, min(max(bucket, SHORTEST_PADDED_ROW), self.seq_len)

    def _batch(self, rows: Sequence[Example], shape: tuple[int, int]) -> Batch:
        """The models are causal, so any token will do for padding on the right."""
        input_ids, targets = np.zeros(shape, np.int32), np.full(shape, IGNORED, np.int32)
        for row, example in enumerate(rows):
            input_ids[row, : _length(example)] = example.input_ids[: _length(example)]
            targets[row, example.trained - 1] = example.input_ids[example.trained]
        return Batch.of(self.vocab_size, input_ids, targets)


def _length(example: Example) -> int:
    """Of its row: the tokens before the last trained one."""
    return int(example.trained.max(initial=1))


@lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, count: int) -> Array:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[epoch])).permutation(count)
