"""An epoch's order of rows, without a table of them all.

The data is striped across shuffle shards, so that each shard draws on all of it. An epoch takes the
shards in a random order, and the rows of each in a random order.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from gradgate.oracle.spec.arrays import Array


def generator(seed: int, epoch: int, shard: int = 0) -> np.random.Generator:
    """An independent random generator for each epoch and shard."""
    key = [epoch, shard] if shard else [epoch]
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def locate(
    sizes: tuple[int, ...], seed: int, epoch: int, start: int, stop: int
) -> Iterator[tuple[int, slice]]:
    """Find an epoch's rows from `start` to `stop`, as slices of shards of these `sizes`."""
    shards, edges = _shard_order(sizes, seed, epoch)
    for place in range(edges[1:].searchsorted(start, "right"), len(sizes)):
        if edges[place] >= stop:
            return
        yield int(shards[place]), slice(max(start - edges[place], 0), stop - edges[place])


@lru_cache(maxsize=2)
def _shard_order(sizes: tuple[int, ...], seed: int, epoch: int) -> tuple[Array, Array]:
    shards = generator(seed, epoch, len(sizes)).permutation(len(sizes))
    return shards, np.concatenate([[0], np.cumsum(np.array(sizes)[shards])])
