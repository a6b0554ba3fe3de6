"""The fuzzer's strategies for awkward sizes and values."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeVar

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import IGNORED
from gradgate.parity.samples import document_positions, spread, uniform

Item = TypeVar("Item")

HUGE = (2**3, 2**6, 2**10, 2**14)
TINY = (2**-6, 2**-14, 2**-20, 2**-30)
DISTORTIONS = (
    "huge",
    "tiny",
    "zero",
    "zero rows",
    "uneven rows",
    "equal rows",
    "outlier",
    "offset",
)


class Draw:
    """Draws random sizes and arrays. Every choice is an index, and a lower one is simpler.

    Hypothesis provides `index_below(n)`, which makes the choices, and so can shrink them.
    """

    def __init__(self, index_below: Callable[[int], int]) -> None:
        self._index_below = index_below
        self.rng = np.random.default_rng(index_below(2**16))

    def choice(self, options: Sequence[Item]) -> Item:
        return options[self._index_below(len(options))]

    def one_in(self, n: int) -> bool:
        return self._index_below(n) == n - 1

    def size(self, most: int, *tiles: int, step: int = 1) -> int:
        """A multiple of `step`, about half of the time on or beside a tile's first multiples."""
        return self.choice(_sizes(most, tiles, step))

    def matrix(self, widest: int, step: int) -> tuple[int, int]:
        """A shape (rows, C) for the per-token kernels, in which a warp takes 128 or 256 channels.

        A few have so many rows that a row block holds three.
        """
        if self.one_in(40):
            return 3071 + self.size(4), step
        return self.size(40, 32), self.size(widest, 128, 256, 1024, widest, step=step)

    def positions(self, B: int, T: int, *tiles: int) -> Array:
        """Positions for rows of one to four documents, which often start near a tile's edge."""
        if T == 1 or not self.one_in(2):
            return document_positions(B, T).astype(np.int32)
        starts = [
            sorted(self.size(T - 1, *tiles) for _ in range(self.choice(range(4)))) for _ in range(B)
        ]
        return document_positions(B, T, starts).astype(np.int32)

    def tokens(self, V: int, *shape: int) -> Array:
        """Token ids. Sometimes they are only the first and the last, so each comes up often."""
        ends = self.one_in(6)
        tokens = self.rng.choice([0, V - 1], shape) if ends else self.rng.integers(V, size=shape)
        return tokens.astype(np.int32)

    def targets(self, V: int, *shape: int) -> Array:
        targets, share = self.tokens(V, *shape), self.choice((0, 0, 0, 0.3, 0.3, 0.6, 0.9, 1))
        targets[self.rng.random(shape) < share] = IGNORED
        return targets

    def between(self, low: float, high: float, *shape: int) -> Array:
        return uniform(self.rng, shape, low, high)

    def values(self, *shape: int, odds: int = 5) -> Array:
        """An array of values near 1, but distorted one time in `odds`."""
        x = spread(self.rng, shape)
        return self.distorted(x) if self.one_in(odds) else x

    def distorted(self, x: Array) -> Array:
        """A copy with extreme magnitudes, zeros, equal rows, an outlier or an offset."""
        rows = x.reshape(-1, x.shape[-1]).copy()
        match self.choice(DISTORTIONS):
            case "huge":
                rows *= self.choice(HUGE)
            case "tiny":
                rows *= self.choice(TINY)
            case "zero":
                rows[:] = 0
            case "zero rows":
                rows[self.rng.random(len(rows)) < 0.5] = 0
            case "uneven rows":
                rows *= 2 ** self.between(-12, 4, len(rows), 1)
            case "equal rows":
                rows[:] = rows[0]
            case "outlier":
                rows[:, self.rng.integers(rows.shape[1])] *= self.choice(HUGE)
            case "offset":
                rows += np.abs(rows).max() * self.choice((1, 8, 64, 512))
        return rows.reshape(x.shape)


@cache
def _sizes(most: int, tiles: tuple[int, ...], step: int) -> list[int]:
    """The sizes in ascending order, with the tiles' edges repeated to fill half of the list."""
    every = range(step, most + 1, step)
    centres = [step, *(tile * n for tile in tiles for n in (1, 2, 3))]
    edges = {size for c in centres for size in (c - step, c, c + step) if size in every}
    return sorted([*every, *list(edges) * (len(every) // len(edges) - 1)])
