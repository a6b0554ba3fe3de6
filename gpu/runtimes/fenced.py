"""Host memory between guard pages ("fences"), so that a wild access faults."""

import ctypes
import mmap
import weakref
from collections import defaultdict

import numpy as np

from gradgate.gpu.tensor import Memory, aligned, ceil_div

FENCE_BYTES = 1 << 20

# A new mapping costs more than most launches do, so small ones are used again.
LARGEST_REUSED = 256 << 10
MOST_SPARES = 256  # in all, since the fences of each take address space

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Pages:
    def __init__(self, nbytes: int) -> None:
        self._map = mmap.mmap(-1, nbytes + 2 * FENCE_BYTES, mmap.MAP_PRIVATE, prot=0)
        start = np.frombuffer(self._map, np.uint8).ctypes.data + FENCE_BYTES
        if _protect(start, nbytes, mmap.PROT_READ | mmap.PROT_WRITE):
            raise MemoryError(f"The emulator could not map {nbytes} more bytes.")
        self.end = start + nbytes


class Lease:
    """A hold on some pages. They are not reused for as long as it lives."""

    def __init__(self, pages: Pages) -> None:
        self.pages = pages


_spares: defaultdict[int, list[Pages]] = defaultdict(list)


def fenced_memory(nbytes: int) -> Memory:
    """Allocate memory that ends as close to the guard pages as its alignment allows."""
    size = mmap.PAGESIZE * ceil_div(nbytes, mmap.PAGESIZE)
    lease = Lease(_spares[size].pop() if _spares[size] else Pages(size))
    if size <= LARGEST_REUSED:
        weakref.finalize(lease, _keep_spare, size, lease.pages)
    return Memory(lease.pages.end - aligned(nbytes), nbytes, lease)


def _keep_spare(size: int, pages: Pages) -> None:
    _spares[size].append(pages)
    lists = list(_spares.values())
    if sum(map(len, lists)) > MOST_SPARES:
        del max(lists, key=len)[:1]
