"""Mixing sources of data, each with its share of the examples or of a stream's tokens.

Each source goes through its own rows pass after pass, as it would alone. An epoch ends with the
pass of the source that runs out first, and in the next one the others go on where they were.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from gradgate.formats.long_array import LongArray
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.training.batches.corpus import Corpus
from gradgate.training.batches.example_set import ExampleSet, Row
from gradgate.training.batches.order import Span, spans


class Ingredient(NamedTuple):
    """One --data of a mix, with the number of its tokens."""

    name: str
    weight: float
    tokens: int


@dataclass(frozen=True)
class Mix:
    """The number of rows that each source has, and how many of them an epoch takes."""

    sizes: tuple[int, ...]
    quotas: tuple[int, ...]

    @classmethod
    def of(cls, sizes: Sequence[int], passes: Sequence[float]) -> "Mix":
        quotas = (max(round(size * part), 1) for size, part in zip(sizes, passes, strict=True))
        return cls(tuple(sizes), tuple(quotas))

    def locate(self, seed: int, span: Span) -> Iterator[tuple[int, int, Span]]:
        """Find a span of the mix's rows -> each source's number, its seed and a span of its own."""
        taken = zip(self._taken(span.start), self._taken(span.stop), strict=True)
        for source, (start, stop) in enumerate(taken):
            before = span.epoch * self.quotas[source]
            for own in spans(before + start, before + stop, self.sizes[source]):
                yield source, seed * len(self.sizes) + source, own

    def _taken(self, rows: int) -> Iterator[int]:
        """Yield how many of an epoch's first `rows` each source gives. No count ever falls."""
        left = sum(self.quotas)
        for quota in self.quotas:
            yield (count := (rows * quota + left // 2) // left)
            rows, left = rows - count, left - quota


@dataclass(frozen=True, eq=False, kw_only=True)
class MixedExamples(ExampleSet):
    """The examples of several sources, end to end. A packed row holds those of only one."""

    ingredients: Sequence[Ingredient]

    @cached_property
    def parts(self) -> list[ExampleSet]:
        table = self.examples.table
        firsts = (
            bisect_left(range(table.size), at, key=lambda n: table.between(n, n + 1)["start"][0])
            for at in accumulate((each.tokens for each in self.ingredients), initial=0)
        )
        layout = self.vocab_size, self.seq_len, self.packed, self.padded, self.pack_len
        parts = [ExampleSet(self.examples[a:b], *layout) for a, b in pairwise(firsts)]
        for each, part in zip(self.ingredients, parts, strict=True):
            if not part.examples:
                raise GradgateError(
                    f"--seq-len {self.seq_len} leaves nothing of {each.name} to train on; raise it."
                )
        return parts

    @cached_property
    def mix(self) -> Mix:
        return Mix.of([part.rows for part in self.parts], self._passes)

    @property
    def rows(self) -> int:
        return sum(self.mix.quotas)

    @property
    def epoch_lengths(self) -> Mapping[int, float]:
        counts = defaultdict[int, float](float)
        for part, passes in zip(self.parts, self._passes, strict=True):
            for length, count in part.epoch_lengths.items():
                counts[length] += count * passes
        return counts

    def rows_in(self, seed: int, span: Span) -> Iterator[Row]:
        for source, own_seed, own in self.mix.locate(seed, span):
            yield from self.parts[source].rows_in(own_seed, own)

    @property
    def _passes(self) -> list[float]:
        return _passes(self.ingredients, [len(part.examples) for part in self.parts])


@dataclass(frozen=True)
class MixedCorpus(Corpus):
    """The streams of several sources, end to end. A row holds the tokens of only one."""

    ingredients: Sequence[Ingredient]
    parts: Sequence[Corpus]
    mix: Mix

    @classmethod
    def of(
        cls, parts: Sequence[Corpus], ingredients: Sequence[Ingredient], seq_len: int
    ) -> "MixedCorpus":
        sizes = [part.rows_per_epoch(seq_len) for part in parts]
        return cls(
            LongArray.joined([part.training for part in parts]),
            LongArray.joined([part.held_out for part in parts]),
            parts[0].vocab_size,
            ingredients,
            parts,
            Mix.of(sizes, _passes(ingredients, sizes)),
        )

    def rows_per_epoch(self, seq_len: int) -> int:
        return sum(self.mix.quotas)

    def rows_in(self, seed: int, span: Span, seq_len: int) -> Iterator[Array]:
        for source, own_seed, own in self.mix.locate(seed, span):
            yield from self.parts[source].rows_in(own_seed, own, seq_len)


def _passes(ingredients: Sequence[Ingredient], counts: Sequence[int]) -> list[float]:
    """The part of each source's `counts` items that an epoch takes, which for one is all."""
    most = max(each.weight for each in ingredients)
    rates = [each.weight / most / count for each, count in zip(ingredients, counts, strict=True)]
    return [rate / max(rates) for rate in rates]
