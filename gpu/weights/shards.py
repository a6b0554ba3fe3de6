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
from gradgate.oracle.spec.optimizers import AdamW, Optimizer
from gradgate.oracle.spec.parameters import Parameter, trainable_table

# Of matrices. The last one's reduction follows the backward pass, and all others' overlap with it.
BUCKETS = 16


class Bucket(NamedTuple):
    """A bucket's ranges of segments: the whole, this rank's part, and its place in the shard."""

    whole: slice
    part: slice
    held: slice
    has_vectors: bool
    is_orthogonalized: bool


class Piece(NamedTuple):
    """Some elements that a rank holds: in the layout, in its shard, and within their tensor."""

    whole: slice
    held: slice
    within: slice


class Shards:
    """The layout and its buckets. Vectors come first, since the kernels read them in float32.

    Matrices lie in the order of their use, so the backward pass completes the last bucket first.
    A group that does not communicate `is_whole`, and needs no such order and only one bucket.

    The `matrices` that the optimiser orthogonalises come last, in buckets of their own. So only
    the shard's first `adamw_segments` need AdamW's v.
    """

    def __init__(
        self, config: ModelConfig, runs: Runs, group: Group, optimizer: type[Optimizer] = AdamW
    ) -> None:
        self.rank, self.ranks, self.table = group.rank, group.size, trainable_table(config)
        self.is_whole = not group.communicates
        self.matrices, self.holders = optimizer.matrices(config), optimizer.holders(config)

        def region(p: Parameter) -> int:
            return 2 if p.name in self.matrices else int(p.is_matrix and not self.is_whole)

        shapes: dict[str, Shape] = {}
        ends: list[int] = []
        # In segments, so that each part's optimiser groups are aligned.
        unit = 1 if self.is_whole else 2 * self.ranks
        for index in range(3):
            shapes |= {name: p.shape for name, p in self.table.items() if region(p) == index}
            used = Layout(shapes, runs, config.head).used
            shapes[f"padding {index}"] = (-used % unit, SEGMENT)
            ends.append(used + -used % unit)
        self.layout = Layout(shapes, runs, config.head)
        vectors, others, end = ends if self.table else [self.layout.segments] * 3
        self.vector_segments, self.held_segments = vectors, end // self.ranks
        self.adamw_segments = others // self.ranks

        most = 1 if self.is_whole else BUCKETS
        count = min(max((end - vectors) * SEGMENT // group.smallest_bucket, 1), most)
        size = unit * max(ceil_div(end - vectors, count * unit), 1)
        starts = sorted({0, *range(vectors, others, size), *range(others, end, size)})
        self.buckets = list(map(self._bucket, starts, [*starts[1:], end]))

    def cut(self, name: str, tensor: ArrayLike) -> Array:
        """The elements of a tensor that this rank holds, which may be none."""
        flat = np.asarray(tensor).reshape(-1)
        pieces = [flat[piece.within] for piece in self.pieces(self.layout.elements_of(name))]
        return pieces[0] if len(pieces) == 1 else np.concatenate([flat[:0], *pieces])

    def joined(self, name: str, cuts: Sequence[Array]) -> Array:
        """The tensor, from every rank's `cut` of it."""
        if len(cuts) == 1:
            return cuts[0].reshape(self.table[name].shape)
        flat = np.empty(self.table[name].size, cuts[0].dtype)
        for rank, rest in enumerate(cuts):
            for _, _, piece in self.pieces(self.layout.elements_of(name), rank):
                flat[piece], rest = np.split(rest, [piece.stop - piece.start])
        return flat.reshape(self.table[name].shape)

    def held(self, name: str) -> slice:
        """The elements of this rank's shard in which its `cut` lies."""
        span = self.layout.elements_of(name)
        return slice(self._held_before(span.start), self._held_before(span.stop))

    def pieces(self, span: slice, rank: int | None = None) -> list[Piece]:
        """What a rank, by default this one, holds of these elements of the layout."""
        rank, found = self.rank if rank is None else rank, []
        for bucket in self.buckets:
            size = (bucket.part.stop - bucket.part.start) * SEGMENT
            first = bucket.whole.start * SEGMENT + rank * size
            start, stop = (min(max(x, span.start), span.stop) for x in (first, first + size))
            if start < stop:
                origins = 0, first - bucket.held.start * SEGMENT, span.start
                found.append(Piece(*(slice(start - x, stop - x) for x in origins)))
        return found

    def _held_before(self, element: int) -> int:
        parts = (range(b.part.start * SEGMENT, b.part.stop * SEGMENT) for b in self.buckets)
        return sum(min(max(element - part.start, 0), len(part)) for part in parts)

    def _bucket(self, start: int, stop: int) -> Bucket:
        size = (stop - start) // self.ranks
        first = start + self.rank * size
        held = slice(start // self.ranks, stop // self.ranks)
        kinds = start < self.vector_segments, held.start >= self.adamw_segments
        return Bucket(slice(start, stop), slice(first, first + size), held, *kinds)
