"""The shapes of a decoder's passes. Each needs a graph, which is slow to make, so they are few."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from gradgate.gpu.ops.thin_matmul import MOST_ROWS
from gradgate.gpu.tensor import ceil_div
from gradgate.oracle.spec.decoder import Piece

PASS_TOKENS = 4096  # enough to fill a GPU


class Pass(NamedTuple):
    """Pieces that are computed together, padded to B rows of T tokens."""

    B: int
    T: int
    pieces: Sequence[Piece]


def step_rows(rows: int, slots: int) -> int:
    """The rows of the step that takes so many. Idle rows read no cache, and cost little."""
    return min(next((n for n in (1, MOST_ROWS, 64) if rows <= n), 128 * ceil_div(rows, 128)), slots)


def passes(
    pieces: Sequence[Piece], slots: int, whole: bool, kind: Callable[[Piece], Hashable]
) -> Iterator[Pass]:
    """Batch the pieces of one `kind` and about one length. Long ones are cut, and come in order.

    If `whole`, no sequence's first piece is cut: only for that does attention have fast kernels.
    """
    while pieces:
        groups, rest = defaultdict[tuple[int, Hashable], list[Piece]](list), []
        for piece in pieces:
            count = len(piece.ids) if whole and not piece.start else PASS_TOKENS
            first = piece._replace(ids=piece.ids[:count])
            groups[_padded(len(first.ids)), kind(first)].append(first)
            if ids := piece.ids[count:]:
                rest.append(piece._replace(start=piece.start + count, ids=ids))
        for (T, _), group in groups.items():
            many = max(min(PASS_TOKENS // T, slots), 1)
            while group:
                B = many if len(group) > max(many // 4, 1) else 1
                yield Pass(B, T, group[:B])
                del group[:B]
        pieces = rest


def _padded(tokens: int) -> int:
    """The next of 16, 64, 128 and the multiples of 256, of which an octave has at most four."""
    step = max(1 << (tokens - 1).bit_length() >> 3, 256)
    return next((n for n in (16, 64, 128) if tokens <= n), step * ceil_div(tokens, step))
