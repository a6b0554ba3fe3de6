"""The pages of a key/value cache: which sequence has which, and room for more."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from gradgate.gpu.blocks.base import Kept
from gradgate.gpu.ops.cached_attention import NO_PAGE, PAGE
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import INT32, Tensor, ceil_div
from gradgate.oracle.spec.errors import OutOfMemoryError

FEWEST_PAGES = 32
MEMORY_SHARE = 0.8  # of what is free, that a pool takes ahead of need. Passes need some too.


class Span(NamedTuple):
    """The tokens of a slot from `begin` up to `end`."""

    slot: int
    begin: int
    end: int


class PagePool:
    """The pages of all layers with one `window`. A page has the same number in each of them.

    Growing moves the tensors and shrinking frees them, so `before_growing` must drop the programs
    that use them.
    """

    def __init__(
        self,
        runtime: Runtime,
        window: int,
        kept: Kept,
        slots: int,
        before_growing: Callable[[], None],
    ) -> None:
        self._runtime, self._window, self._kept = runtime, window, kept
        self._before_growing = before_growing
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in kept.values()]
        self._page_bytes, self._layer_bytes = sum(sizes), max(sizes)
        self._tensors: dict[str, Tensor] = {}
        self._users: list[int] = []  # how many sequences have each page
        self._free: list[int] = []
        self._fewest = FEWEST_PAGES
        self._held = [range(0)] * slots  # the places in each row of the table that have a page
        self._table = np.full((slots, FEWEST_PAGES), NO_PAGE, np.int32)
        self._changed: set[int] = set()
        self.table = runtime.tensor(self._table, INT32)

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return {name: x[: len(self._users)] for name, x in self._tensors.items()}

    def first_seen(self, position: int) -> int:
        """The first token that a query at this position reads."""
        return max(position + 1 - self._window, 0) if self._window else 0

    def reserve(self, tokens: int, longest: int) -> None:
        slots = len(self._held)
        self._widen(ceil_div(min(longest, tokens, self._affordable() * PAGE), PAGE))
        tokens = min(tokens, slots * (self._window + PAGE)) if self._window else tokens
        # Its own pages count as free, or each call would take a share of what the last one left.
        most = int(MEMORY_SHARE * (len(self._users) + self._free_bytes() / self._page_bytes))
        if (wanted := min(ceil_div(tokens, PAGE) + slots, most)) > len(self._users):
            self._grow(0, wanted)

    def shrink(self) -> None:
        """Free all pages, unless a sequence has any. It then starts from only those needed."""
        if not any(self._users):
            self._before_growing()
            self._runtime.synchronize()
            self._tensors, self._users, self._free, self._fewest = {}, [], [], 1

    def hold(self, spans: Iterable[Span]) -> None:
        """Give these tokens pages, and take those before them away."""
        wanted = {x.slot: range(x.begin // PAGE, ceil_div(x.end, PAGE)) for x in spans}
        wanted = {slot: places for slot, places in wanted.items() if places != self._held[slot]}
        for slot, places in wanted.items():
            self._drop(slot, before=places.start)
        new = [
            (slot, place)
            for slot, places in wanted.items()
            for place in range(max(self._held[slot].stop, places.start), places.stop)
        ]
        self._widen(1 + max((place for _, place in new), default=0))
        pages = self._take(len(new))
        for (slot, place), page in zip(new, pages, strict=True):
            self._table[slot, place] = page
            self._held[slot] = range(wanted[slot].start, place + 1)
            self._changed.add(slot)

    def release(self, slot: int) -> None:
        self._drop(slot, before=self._held[slot].stop)
        self._held[slot] = range(0)

    def share(self, source: int, target: int, length: int) -> None:
        """Give an empty slot the source's first tokens. Only a page that is not full is copied."""
        first, full = self.first_seen(length) // PAGE, length // PAGE
        self._table[target, first:full] = pages = self._table[source, first:full]
        for page in pages.tolist():
            self._users[page] += 1
        self._held[target] = range(first, full)
        self._changed.add(target)
        if length % PAGE:
            self.hold([Span(target, first * PAGE, length)])
            to, origin = self._table[[target, source], full].tolist()
            for x in self._tensors.values():
                self._runtime.copy(x[to], x[origin])

    def upload(self) -> None:
        """Bring the device's table up to date."""
        if self._changed:
            rows = slice(min(self._changed), max(self._changed) + 1)
            self._runtime.upload(self.table[rows], self._table[rows])
            self._changed.clear()

    def _drop(self, slot: int, before: int) -> None:
        held = self._held[slot]
        for place in range(held.start, min(before, held.stop)):
            page, self._table[slot, place] = self._table.item(slot, place), NO_PAGE
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)
            self._held[slot] = range(place + 1, held.stop)
            self._changed.add(slot)

    def _take(self, count: int) -> list[int]:
        if (lacking := count - len(self._free)) > 0 or not self._users:
            self._grow(max(len(self._users) + lacking, 1), max(2 * len(self._users), self._fewest))
        pages = [self._free.pop() for _ in range(count)]
        for page in pages:
            self._users[page] = 1
        return pages

    def _widen(self, places: int) -> None:
        if places > (width := self._table.shape[1]):
            more = (0, 0), (0, max(places, 4 * width) - width)
            wider = np.pad(self._table, more, constant_values=NO_PAGE)
            self._before_growing()
            self.table, self._table = self._runtime.tensor(wider, INT32), wider

    def _free_bytes(self) -> float:
        runtime = self._runtime
        return min(runtime.free_bytes(), runtime.limit - runtime.allocated_bytes, sys.maxsize)

    def _affordable(self, share: float = MEMORY_SHARE) -> int:
        """How many pages there can be. While a layer moves, its old pages are there too."""
        have, free = len(self._users), self._free_bytes()
        room = min(share * free, free - have * self._layer_bytes)
        return have + max(int(room), 0) // self._page_bytes

    def _grow(self, needed: int, wanted: int) -> None:
        """The layers move one at a time, so this needs little more memory than it keeps."""
        have, count = len(self._users), max(needed, min(wanted, self._affordable()))
        if needed > (most := self._affordable(share=1)):
            raise OutOfMemoryError(
                f"The key/value cache would take {needed * self._page_bytes / 2**30:.3g} GiB, and "
                f"there is room for {most * self._page_bytes / 2**30:.3g}."
            )
        if count <= have:
            return
        self._before_growing()
        for name, (shape, dtype) in self._kept.items():
            larger = self._runtime.zeros((count, *shape), dtype)
            if have:
                self._runtime.copy(larger[:have], self._tensors[name][:have])
                self._runtime.synchronize()  # before the old one is freed
            self._tensors[name] = larger
        self._users += [0] * (count - have)
        self._free += reversed(range(have, count))
