"""How ranks divide the trainable parameters among them.

The flat buffers are cut into buckets, and each bucket into one equal part for each rank. A rank's
parts, one after the other, are its shard.

    the buffer      | a b | c  d | e  f | g  h |     a bucket of vectors and three of matrices
    rank 1's shard  | b | d | f | h |                of two ranks
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gradgate.gpu.ops.adamw import SEGMENT
from gradgate.gpu.tensor import ceil_div
from gradgate.gpu.weights.layout import Layout, Runs
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.group import Group
from gradgate.oracle.spec.layers import Shape
from gradgate.oracle.spec.parameters import trainable_table

# Of matrices. The last one's reduction follows the backward pass, and all others' overlap with it.
BUCKETS = 16


class Bucket(NamedTuple):
    """A bucket's ranges of segments: the whole, this rank's part, and its place in the shard."""

    whole: slice
    part: slice
    held: slice
    has_vectors: bool


class Shards:
    """The layout and its buckets. Vectors come first, since the kernels read them in float32.

    Matrices lie in the order of their use, so the backward pass completes the last bucket first.
    A group that does not communicate has one bucket, which `is_whole` and needs no such order.
    """

    def __init__(self, config: ModelConfig, runs: Runs, group: Group) -> None:
        self.rank, self.ranks, self.table = group.rank, group.size, trainable_table(config)
        self.is_whole = not group.communicates
        if self.is_whole:
            self.layout = Layout({n: p.shape for n, p in self.table.items()}, runs, config.head)
            self.vector_segments = self.held_segments = self.layout.segments
            self.buckets = [self._bucket(0, self.layout.segments)]
            return
        shapes: dict[str, Shape] = {}
        ends: list[int] = []
        unit = 2 * self.ranks  # segments, so that each part's optimiser groups are aligned
        for matrices in (False, True):
            shapes |= {n: p.shape for n, p in self.table.items() if p.is_matrix == matrices}
            used = Layout(shapes, runs, config.head).used
            shapes[f"padding {len(ends)}"] = (-used % unit, SEGMENT)
            ends.append(used + -used % unit)
        self.layout = Layout(shapes, runs, config.head)
        self.vector_segments, self.held_segments = ends[0], ends[1] // self.ranks

        count = min(max((ends[1] - ends[0]) * SEGMENT // group.smallest_bucket, 1), BUCKETS)
        size = unit * max(ceil_div(ends[1] - ends[0], count * unit), 1)
        starts = sorted({0, *range(ends[0], ends[1], size)})
        self.buckets = list(map(self._bucket, starts, [*starts[1:], ends[1]]))

    def cut(self, name: str, tensor: ArrayLike) -> Array:
        """The elements of a tensor that this rank holds, which may be none."""
        flat = np.asarray(tensor).reshape(-1)
        pieces = [flat[piece] for piece in self._pieces(name, self.rank)]
        return pieces[0] if len(pieces) == 1 else np.concatenate([flat[:0], *pieces])

    def joined(self, name: str, cuts: Sequence[Array]) -> Array:
        """The tensor, from every rank's `cut` of it."""
        if len(cuts) == 1:
            return cuts[0].reshape(self.table[name].shape)
        flat = np.empty(self.table[name].size, cuts[0].dtype)
        for rank, rest in enumerate(cuts):
            for piece in self._pieces(name, rank):
                flat[piece], rest = np.split(rest, [piece.stop - piece.start])
        return flat.reshape(self.table[name].shape)

    def held(self, name: str) -> slice:
        """The elements of this rank's shard in which its `cut` lies."""
        span = self.layout.elements_of(name)
        return slice(self._held_before(span.start), self._held_before(span.stop))

    def _pieces(self, name: str, rank: int) -> list[slice]:
        span, found = self.layout.elements_of(name), []
        for bucket in self.buckets:
            size = (bucket.part.stop - bucket.part.start) * SEGMENT
            first = bucket.whole.start * SEGMENT + rank * size
            start, stop = (min(max(x, span.start), span.stop) for x in (first, first + size))
            if start < stop:
                found.append(slice(start - span.start, stop - span.start))
        return found

    def _held_before(self, element: int) -> int:
        parts = (range(b.part.start * SEGMENT, b.part.stop * SEGMENT) for b in self.buckets)
        return sum(min(max(element - part.start, 0), len(part)) for part in parts)

    def _bucket(self, start: int, stop: int) -> Bucket:
        size = (stop - start) // self.ranks
        first = start + self.rank * size
        held = slice(start // self.ranks, stop // self.ranks)
        has_vectors = start < self.vector_segments
        return Bucket(slice(start, stop), slice(first, first + size), held, has_vectors)
