"""Arrays that are too long for memory, and are read a block at a time.

`np.memmap` is not used, since mapped pages count as the process's memory.
"""

import hashlib
import os
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from gradgate.files import trying_to
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.progress_line import with_progress

BLOCK = 2**18  # values


@dataclass(frozen=True)
class LongArray:
    """A lazy one-dimensional array. A slice is a view, and `read` loads the values."""

    size: int
    between: Callable[[int, int], Array]  # reads the values from a start up to a stop

    @classmethod
    def of(cls, array: Array) -> "LongArray":
        return cls(array.size, lambda start, stop: array[start:stop])

    @classmethod
    def in_file(cls, file: IO[bytes], dtype: DTypeLike, name: object, skip: int = 0) -> "LongArray":
        """The file's values after `skip` bytes, readable even once it is closed or deleted."""
        width, descriptor = np.dtype(dtype).itemsize, os.dup(file.fileno())

        def between(start: int, stop: int) -> Array:
            with trying_to(f"read {name}"):
                raw = os.pread(descriptor, (stop - start) * width, skip + start * width)
            if len(raw) < (stop - start) * width:
                raise GradgateError(f"{name} was cut short while it was in use.")
            return np.frombuffer(raw, dtype)

        weakref.finalize(between, os.close, descriptor)
        return cls((os.fstat(descriptor).st_size - skip) // width, between)

    @classmethod
    def joined(cls, parts: Sequence["LongArray"]) -> "LongArray":
        edges = [0, *accumulate(part.size for part in parts)]

        def between(start: int, stop: int) -> Array:
            first, last = (bisect_right(edges, at, hi=len(parts)) for at in (start, stop))
            if first == last:
                return parts[first - 1].between(start - edges[first - 1], stop - edges[first - 1])
            views = (
                parts[n][max(start - edges[n], 0) : stop - edges[n]] for n in range(first - 1, last)
            )
            return np.concatenate([view.read() for view in views])

        return cls(edges[-1], between)

    def __getitem__(self, part: slice) -> "LongArray":
        first, last, _ = part.indices(self.size)
        return LongArray(
            max(last - first, 0), lambda start, stop: self.between(first + start, first + stop)
        )

    def read(self) -> Array:
        return self.between(0, self.size)

    def blocks(self) -> Iterator[Array]:
        return (self[start : start + BLOCK].read() for start in range(0, self.size, BLOCK))

    def digest(self, dtype: DTypeLike) -> str:
        """The SHA-256 of the values as `dtype`, however they are stored."""
        digest = hashlib.sha256()
        for block in with_progress(self.blocks(), "Taking a digest of the tokens", self.size):
            digest.update(block.astype(dtype, copy=False).tobytes())
        return digest.hexdigest()
