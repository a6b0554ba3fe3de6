"""The base class of the runtimes, which hold memory, compile kernels and run launches."""

import gc
import math
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gradgate.gpu.launches import Launch, MatmulProblem
from gradgate.gpu.sources import Edit, Variant
from gradgate.gpu.tensor import UINT8, Buffer, DType, Memory, Tensor, expect_shape
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import Precision
from gradgate.oracle.spec.errors import GradgateError, OutOfMemoryError

# Launches that do not depend on each other are spread over this many streams of a graph.
STREAMS = 6
PIECE = 1 << 23  # elements


class KernelFault(RuntimeError):  # noqa: N818
    """A launch did something that no correct kernel does. The message begins with its name."""


class Runtime(ABC):
    """A device that runs launches. Work is queued in order, and `download` waits for it.

    With `band_bytes`, a multiple of 256, each allocation lies between two guard bands.
    """

    name: str
    device: str
    toolchain: str  # whatever else decides the machine code
    architecture: int  # 90 for sm_90
    processors: int  # streaming multiprocessors (SMs)
    shared_limit: int  # the bytes of shared memory that a block can have
    hopper = False  # whether ops take their Hopper variants
    has_fp8 = True  # whether its tensor cores take FP8
    tunes = False  # whether a matmul's algorithm is chosen by timing, which may differ next time
    edit: Edit | None = None  # a planted bug, for all that is compiled from now on
    bus_id = ""  # the PCI address, which tells a machine's GPUs apart
    sharers = 1  # the processes among which the device's free memory is divided
    limit = math.inf  # of the bytes that are allocated at one time

    def __init__(self, band_bytes: int = 0) -> None:
        self.band_bytes = band_bytes
        self._band = np.full(band_bytes, 0xFF, np.uint8)  # NaN, so a stray read shows too
        self.allocated_bytes = 0
        self.peak_bytes = 0
        self.choices: dict[str, int] = {}  # the algorithms that tuning has chosen
        self._modules: dict[Variant, Any] = {}

    def check_precision(self, precision: Precision) -> None:
        if precision == "fp8" and not self.has_fp8:
            raise GradgateError(
                f"--precision fp8 needs Ada (such as an RTX 4090 or an L40S) or a newer GPU, and "
                f"{self.device} has no FP8; use fast."
            )

    def allocate(self, nbytes: int) -> Memory:
        if self.allocated_bytes + nbytes > self.limit:
            gc.collect()
        if (needed := self.allocated_bytes + nbytes) > self.limit:
            raise OutOfMemoryError(
                f"At least {needed / 2**30:.3g} GiB are needed, more than --memory-limit; raise it."
            )
        memory = self._allocate_banded(nbytes) if self.band_bytes else self._allocate(nbytes)
        self._count(nbytes)
        weakref.finalize(memory, self._count, -nbytes)
        return memory

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        """Allocate a resident tensor: one that keeps its contents between programs."""
        tensor = Tensor.unplaced(shape, dtype)
        tensor.buffer.memory = self.allocate(tensor.nbytes)
        self.clear(tensor)
        return tensor

    def clear(self, tensor: Tensor) -> None:
        self._fill(tensor.address, 0, tensor.nbytes)

    def tensor(self, array: ArrayLike, dtype: DType) -> Tensor:
        """Upload an array into a new resident tensor."""
        tensor = self.zeros(np.shape(array), dtype)
        self.upload(tensor, array)
        return tensor

    def upload(self, tensor: Tensor, values: ArrayLike) -> None:
        """Queue a copy of `values`, which may be changed as soon as this returns.

        It converts a piece at a time, so the host never holds a large tensor twice.
        """
        array = np.asarray(values)
        if array.shape != tensor.shape:
            raise ValueError(f"Cannot upload shape {array.shape} into {tensor.shape}.")
        flat = array.reshape(-1)
        for first in range(0, flat.size, PIECE):
            piece = np.ascontiguousarray(flat[first : first + PIECE], tensor.dtype)
            self._upload(tensor.address + first * piece.itemsize, piece)

    def download(self, tensor: Tensor) -> Array:
        array = np.empty(tensor.shape, tensor.dtype)
        self._copy(array.ctypes.data, tensor.address, tensor.nbytes)
        self.synchronize()
        return array

    def copy(self, to: Tensor, source: Tensor) -> None:
        expect_shape(to.shape, source)
        self._copy(to.address, source.address, min(to.nbytes, source.nbytes))

    def poison(self, target: Tensor | Buffer) -> None:
        """Fill with NaN, so that whatever a kernel fails to write shows."""
        if isinstance(target, Buffer):
            target = Tensor(target, (target.nbytes,), UINT8)
        self._fill(target.address, 0xFF, target.nbytes)

    def load(self, variants: Iterable[Variant]) -> None:
        """Compile these, or take them from the cache on disk."""
        missing = [variant for variant in variants if variant not in self._modules]
        if any(variant.needs_fp8 for variant in missing):
            self.check_precision("fp8")
        if missing:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                self._modules.update(zip(missing, pool.map(self._build, missing), strict=True))

    def free_bytes(self) -> float:
        """The device's free memory, or infinity where that is unknown."""
        return math.inf

    @abstractmethod
    def workspace_bytes(self, problem: MatmulProblem) -> int:
        """The scratch memory that this matmul needs."""

    @abstractmethod
    def run(self, launch: Launch) -> None:
        """Queue one launch."""

    @abstractmethod
    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """Make one graph of the launches. The result queues a replay."""

    def capture_chain(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """`capture` on one stream, where a kernel starts before the last has ended if it can."""
        return self.capture(launches)

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all queued work."""

    def side_stream(self) -> AbstractContextManager[None]:
        """Within this context, work goes to a side stream. It waits for all that came before."""
        return nullcontext()

    def join_side_stream(self) -> None:  # noqa: B027
        """Make all later work wait for the side stream."""

    def time_each(self, launches: Sequence[Launch]) -> list[float]:
        """Run the launches one at a time, and return the milliseconds of each."""
        raise GradgateError(f"The {self.name} back end is for checking, and is never timed.")

    @abstractmethod
    def _allocate(self, nbytes: int) -> Memory: ...

    @abstractmethod
    def _copy(self, to: int, source: int, nbytes: int) -> None:
        """Queue a copy. The host's memory in it must be left alone until `synchronize`."""

    @abstractmethod
    def _fill(self, address: int, byte: int, nbytes: int) -> None: ...

    @abstractmethod
    def _compile(self, variant: Variant, source: str, edited: bool) -> Any:
        """Compile a variant. Key a cache on `source`, so no `edited` kernel passes as real."""

    def _upload(self, address: int, piece: Array) -> None:
        """Copy from the host. This default suits a runtime whose copies are synchronous."""
        self._copy(address, piece.ctypes.data, piece.nbytes)

    def _build(self, variant: Variant) -> Any:
        source = variant.source()
        planted = variant.source(self.edit) if self.edit else source
        return self._compile(variant, planted, edited=planted != source)

    def _allocate_banded(self, nbytes: int) -> Memory:
        outer = self._allocate(nbytes + 2 * self.band_bytes)
        memory = Memory(outer.address + self.band_bytes, nbytes, outer.owner)
        self._fill(memory.address, 0xFF, nbytes)
        self._paint(self._bands(memory))
        return memory

    def _bands(self, memory: Memory) -> tuple[int, int]:
        return memory.address - self.band_bytes, memory.address + memory.nbytes

    def _paint(self, bands: Iterable[int]) -> None:
        for band in bands:
            self._copy(band, self._band.ctypes.data, self.band_bytes)

    def _check_bands(self, culprit: str, launches: Iterable[Launch]) -> None:
        """Wait for the launches, and raise if a guard band round their memory has changed."""
        tensors = {
            _allocation(tensor): tensor for launch in launches for tensor, _ in launch.accesses()
        }
        damaged = [tensor for tensor in tensors.values() if self._mend_bands(tensor)]
        if damaged:
            raise KernelFault(f"{culprit} wrote outside a tensor {damaged[0].shape}.")

    def _mend_bands(self, tensor: Tensor) -> bool:
        """Restore a tensor's guard bands for the next launch, and say whether they were damaged."""
        bands, intact = self._bands(_allocation(tensor)), self._band.tobytes()
        damaged = [band for band in bands if self._read(band, self.band_bytes) != intact]
        self._paint(damaged)
        return bool(damaged)

    def _read(self, address: int, nbytes: int) -> bytes:
        array = np.empty(nbytes, np.uint8)
        self._copy(array.ctypes.data, address, nbytes)
        self.synchronize()
        return array.tobytes()

    def _count(self, nbytes: int) -> None:
        self.allocated_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)


def _allocation(tensor: Tensor) -> Memory:
    memory = tensor.buffer.memory
    assert memory is not None
    while isinstance(memory.owner, Memory):
        memory = memory.owner
    return memory
