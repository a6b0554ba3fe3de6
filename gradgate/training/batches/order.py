"""An epoch's order of rows, without a table of them all.

The data is dealt into hands, like cards, so that each hand draws on all of it. An epoch takes the
hands in a random order, and the rows of each in a random order.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from gradgate.oracle.spec.arrays import Array


def generator(seed: int, epoch: int, hand: int = 0) -> np.random.Generator:
    """An independent one for each epoch and hand."""
    key = [epoch, hand] if hand else [epoch]
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def locate(
    sizes: tuple[int, ...], seed: int, epoch: int, start: int, stop: int
) -> Iterator[tuple[int, slice]]:
    """An epoch's rows from `start` to `stop`, as parts of hands that have these numbers of rows."""
    hands, edges = _turns(sizes, seed, epoch)
    for turn in range(edges[1:].searchsorted(start, "right"), len(sizes)):
        if edges[turn] >= stop:
            return
        yield int(hands[turn]), slice(max(start - edges[turn], 0), stop - edges[turn])


@lru_cache(maxsize=2)
def _turns(sizes: tuple[int, ...], seed: int, epoch: int) -> tuple[Array, Array]:
    hands = generator(seed, epoch, len(sizes)).permutation(len(sizes))
    return hands, np.concatenate([[0], np.cumsum(np.array(sizes)[hands])])
