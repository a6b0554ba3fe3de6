"""Host memory between guard pages ("fences"), so that an access outside a tensor faults."""

import ctypes
import mmap
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from gradgate.gpu.tensor import WIDEST_ACCESS, Memory, Tensor, aligned, ceil_div

FENCE_BYTES = 1 << 20
WIDE_FENCE_BYTES = 1 << 35  # as far as a negative 32-bit index reaches
BAND_BYTES = 1024  # at least, on the side of a copy that does not touch its fence
# A signalling NaN. A CPU's arithmetic hands a quiet one on bit for bit, so a kernel that read
# a band and wrote its result to one would go unnoticed.
BAND = b"\x81\xff" * mmap.PAGESIZE

# A new mapping costs more than most launches do, so small ones are used again.
LARGEST_REUSED = 256 << 10
MOST_SPARES = 256  # in all, since the fences of each take address space

_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # Python names it only from 3.13 on
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Pages:
    """Zeros from `begin` to `end`. A page takes memory only once it is written."""

    def __init__(self, nbytes: int, fence: int = FENCE_BYTES) -> None:
        self._map = mmap.mmap(-1, nbytes + 2 * fence, mmap.MAP_PRIVATE | _NO_RESERVE, prot=0)
        self.begin = np.frombuffer(self._map, np.uint8).ctypes.data + fence
        self.end = self.begin + nbytes
        if _protect(self.begin, nbytes, mmap.PROT_READ | mmap.PROT_WRITE):
            raise MemoryError(f"The emulator could not map {nbytes} more bytes.")


_spares: defaultdict[int, list[Pages]] = defaultdict(list)


def sparse_memory(nbytes: int) -> Memory:
    """Zeros that may be far more than the machine's memory, as long as few are touched."""
    pages = Pages(_whole_pages(nbytes), WIDE_FENCE_BYTES)
    return Memory(pages.end - aligned(nbytes), nbytes, pages)


def has_address_space(nbytes: int) -> bool:
    """Whether that much can be mapped, which `ulimit -v` or strict overcommit may forbid."""
    try:
        Pages(nbytes)
    except (OSError, MemoryError):
        return False
    return True


@contextmanager
def borrowed(nbytes: int) -> Iterator[Pages]:
    """The fewest pages that hold that much, with whatever their last user left in them."""
    size = _whole_pages(nbytes)
    pages = _spares[size].pop() if _spares[size] else Pages(size)
    yield pages
    if size <= LARGEST_REUSED:
        _spares[size].append(pages)
        if sum(map(len, _spares.values())) > MOST_SPARES:
            del max(_spares.values(), key=len)[0]


@dataclass
class Extent:
    """The addresses of a tensor, or of several that overlap."""

    begin: int
    end: int
    tensors: list[Tensor]
    written: bool


class Copies(ExitStack):
    """A launch's tensors, each copied to pages of its own, and against the fence at one end.

    A copy keeps its address modulo WIDEST_ACCESS. The rest of its pages is a band of NaN.
    """

    def __init__(self, accesses: Sequence[tuple[Tensor, bool]], at_end: bool) -> None:
        super().__init__()
        self.addresses: dict[Tensor, int] = {}
        self._copies: list[tuple[Extent, Pages, int]] = []
        for extent in _extents(accesses):
            nbytes = extent.end - extent.begin
            pages = self.enter_context(borrowed(nbytes + BAND_BYTES + WIDEST_ACCESS))
            room = pages.end - nbytes - pages.begin if at_end else WIDEST_ACCESS - 1
            copy = pages.begin + room - (room - extent.begin) % WIDEST_ACCESS
            ctypes.memmove(copy, extent.begin, nbytes)
            for band, content in _bands(pages, copy, nbytes):
                ctypes.memmove(band, content, len(content))
            self.addresses |= {x: copy + x.address - extent.begin for x in extent.tensors}
            self._copies.append((extent, pages, copy))

    def write_back(self) -> Tensor | None:
        """Returns a tensor beside which the launch has written, if there is one."""
        for extent, pages, copy in self._copies:
            nbytes = extent.end - extent.begin
            for band, content in _bands(pages, copy, nbytes):
                if ctypes.string_at(band, len(content)) != content:
                    return extent.tensors[0]
            if extent.written:
                ctypes.memmove(extent.begin, copy, nbytes)
        return None


def _whole_pages(nbytes: int) -> int:
    return mmap.PAGESIZE * max(ceil_div(nbytes, mmap.PAGESIZE), 1)


def _extents(accesses: Sequence[tuple[Tensor, bool]]) -> list[Extent]:
    extents: list[Extent] = []
    for tensor, written in sorted(accesses, key=lambda access: access[0].address):
        begin = tensor.address
        if not extents or extents[-1].end <= begin:
            extents.append(Extent(begin, begin, [], False))
        last = extents[-1]
        last.end, last.written = max(last.end, begin + tensor.nbytes), last.written or written
        last.tensors.append(tensor)
    return extents


def _bands(pages: Pages, copy: int, nbytes: int) -> Iterator[tuple[int, bytes]]:
    """The address and the content of what lies before and after a copy."""
    for begin, end in ((pages.begin, copy), (copy + nbytes, pages.end)):
        yield begin, BAND[begin % 2 :][: end - begin]
