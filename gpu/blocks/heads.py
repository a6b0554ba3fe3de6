"""Moves heads between tensors, for layers whose projections are not plain q, k and v."""

from collections.abc import Sequence

from gradgate.gpu.blocks.base import Shared
from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.gather_heads import gather_heads
from gradgate.gpu.tensor import INT32, Tensor


class HeadMover:
    """Makes tensors out of the heads of up to three others. A head is `size` channels."""

    def __init__(self, p: Program, shared: Shared, size: int) -> None:
        self._p, self._known, self._size = p, shared.picks, size

    def take(self, *parts: Tensor | tuple[Tensor, Sequence[int]]) -> Tensor:
        """Whole tensors, or these heads of them, side by side."""
        moves, end = [], 0
        for part in parts:
            x, heads = (part, range(self._count(part))) if isinstance(part, Tensor) else part
            moves.append((x, heads, range(end, end := end + len(heads))))
        return self._gather(moves)

    def place(self, *parts: tuple[Tensor, Sequence[int]]) -> Tensor:
        """Put each tensor's first heads in these places. Two that share a place are added."""
        return self._gather([(x, range(len(places)), places) for x, places in parts])

    def _gather(self, moves: Sequence[tuple[Tensor, Sequence[int], Sequence[int]]]) -> Tensor:
        firsts, terms = dict[Tensor, int](), dict[int, list[int]]()
        for x, heads, places in moves:
            first = firsts.setdefault(x, sum(map(self._count, firsts)))
            for head, place in zip(heads, places, strict=True):
                terms.setdefault(place, []).append(first + head)
        picks = tuple((*terms[place], -1)[:2] for place in range(len(terms)))
        if picks not in self._known:
            self._known[picks] = self._p.runtime.tensor(picks, INT32)
        return gather_heads(self._p, self._known[picks], self._size, *firsts)

    def _count(self, x: Tensor) -> int:
        return x.shape[1] // self._size
