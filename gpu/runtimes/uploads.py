"""Asynchronous host-to-device copies, whose sources are kept alive until they are read."""

from collections.abc import Callable

from gradgate.oracle.spec.arrays import Array

MOST_KEPT_BYTES = 8 << 20  # many micro-batches' tokens


class Uploads:
    """The uploads of one stream. The caller may change or drop an array as soon as it is queued.

    cudaMemcpyAsync may return before it has read its source, even a pageable one. So small arrays
    are copied and kept until the stream is next waited for, and large ones are waited for at once.
    """

    def __init__(self, copy: Callable[[int, int, int], None], wait: Callable[[], None]) -> None:
        self._copy, self._wait = copy, wait
        self._kept: list[Array] = []
        self._kept_bytes = 0

    def queue(self, address: int, array: Array) -> None:
        """Queue a copy of `array`, which must be contiguous."""
        self._kept_bytes += array.nbytes
        fits = self._kept_bytes <= MOST_KEPT_BYTES
        self._kept.append(source := array.copy() if fits else array)
        self._copy(address, source.ctypes.data, source.nbytes)
        if not fits:
            self.synchronize()

    def synchronize(self) -> None:
        """Wait for the stream, and let go of the sources."""
        self._wait()
        self._kept, self._kept_bytes = [], 0
