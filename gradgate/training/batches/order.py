"""An epoch's order of rows, without a table of them all.

The data is striped across shuffle shards, so that each shard draws on all of it. An epoch takes the
shards in a random order, and the rows of each in a random order.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gradgate.oracle.spec.arrays import Array

CACHED = 32  # orders that are kept, since each source of a mix has its own


class Span(NamedTuple):
    """The rows of an epoch from `start` up to `stop`."""

    epoch: int
    start: int
    stop: int


def spans(start: int, stop: int, rows: int) -> Iterator[Span]:
    """Cut a range of rows, counted from the run's first, where epochs of so many `rows` end."""
    while start < stop:
        epoch, first = divmod(start, rows)
        yield Span(epoch, first, min(stop - epoch * rows, rows))
        start = (epoch + 1) * rows


def generator(seed: int, epoch: int, shard: int = 0) -> np.random.Generator:
    """An independent random generator for each epoch and shard."""
    key = [epoch, shard] if shard else [epoch]
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def locate(sizes: tuple[int, ...], seed: int, span: Span) -> Iterator[tuple[int, slice]]:
    """Find a span's rows, as slices of shards of these `sizes`."""
    epoch, start, stop = span
    shards, edges = _shard_order(sizes, seed, epoch)
    for place in range(edges[1:].searchsorted(start, "right"), len(sizes)):
        if edges[place] >= stop:
            return
        yield int(shards[place]), slice(max(start - edges[place], 0), stop - edges[place])


@lru_cache(CACHED)
def _shard_order(sizes: tuple[int, ...], seed: int, epoch: int) -> tuple[Array, Array]:
    shards = generator(seed, epoch, len(sizes)).permutation(len(sizes))
    return shards, np.concatenate([[0], np.cumsum(np.array(sizes)[shards])])
