"""Reads a few entries of large tensors, without moving the rest to the host."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.sample import WARPS, extremes, gather
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.sources import Variant
from gradgate.gpu.tensor import BFLOAT16, FLOAT64, INT32, UINT8, DType, Tensor, ceil_div
from gradgate.oracle.spec.arrays import Array

SMALL_BYTES = 1 << 18  # up to which a download is quicker than a launch
MOST_INDICES, PIECE_BYTES = 1 << 15, 1 << 20  # of a launch: on each axis, and of its result
STAGING_BYTES = PIECE_BYTES + 2 * MOST_INDICES * INT32.itemsize
LEAST_STAGED_BYTES = 64 * STAGING_BYTES  # a device that holds less has everything downloaded
BLOCKS_PER_PROCESSOR = 4
VARIANTS = [Variant("sample", (("FAST", fast),)) for fast in (0, 1)]


def staging_bytes(allocated: int) -> int:
    """What a sampler may allocate besides that many bytes."""
    return STAGING_BYTES * (allocated >= LEAST_STAGED_BYTES)


class Sampler:
    """Queues behind the runtime's other work and waits for it."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def extremes(self, x: Tensor) -> list[tuple[float, int]]:
        """The largest element and minus the smallest, with their flat indices. NaN is both."""
        if self._is_small(x) or x.dtype == FLOAT64:
            values = self.runtime.download(x).astype(np.float64).ravel()
            high, low = int(values.argmax()), int(values.argmin())  # both stop at NaN
            scores = np.nan_to_num([values[high], -values[low]], nan=np.inf, posinf=np.inf)
            return list(zip(scores.tolist(), (high, low), strict=True))
        warps = WARPS * BLOCKS_PER_PROCESSOR * self.runtime.processors
        best = self._staged(0, (warps, 2, 2), FLOAT64)
        self._run(lambda p: extremes(p, x, best), fast=x.dtype == BFLOAT16)
        sides = self.runtime.download(best).swapaxes(0, 1)
        winners = (side[side[:, 1].argmax()] for side in sides)
        return [(float(score), int(index)) for index, score in winners]

    def take(self, x: Tensor, indices: Sequence[Array]) -> Array:
        """Download `x[np.ix_(*indices)]`. Each axis's indices are distinct and ascending."""
        shape = tuple(len(own) for own in indices)
        if shape == x.shape:
            return self.runtime.download(x)
        if self._is_small(x):
            return self.runtime.download(x)[np.ix_(*indices)]
        *leading, columns = indices
        rows = np.zeros(1, int)
        for own, length in zip(leading, x.shape, strict=False):
            rows = np.add.outer(rows * length, own).ravel()
        size = x.dtype.itemsize
        matrix = Tensor(x.buffer, (x.size // x.shape[-1], x.shape[-1], size), UINT8, x.offset)
        out = np.empty((len(rows), len(columns), size), np.uint8)
        for across in _pieces(len(columns), MOST_INDICES):
            height = min(PIECE_BYTES // (size * len(columns[across])), MOST_INDICES)
            for down in _pieces(len(rows), height):
                out[down, across] = self._gather(matrix, rows[down], columns[across])
        return out.view(x.dtype).reshape(shape)

    def _is_small(self, x: Tensor) -> bool:
        return x.nbytes <= SMALL_BYTES or not staging_bytes(self.runtime.allocated_bytes)

    def _gather(self, matrix: Tensor, rows: Array, columns: Array) -> Array:
        both = self._staged(PIECE_BYTES, (len(rows) + len(columns),), INT32)
        self.runtime.upload(both, np.concatenate([rows, columns]))
        out = self._staged(0, (len(rows), len(columns), matrix.shape[-1]), UINT8)
        self._run(lambda p: gather(p, matrix, both[: len(rows)], both[len(rows) :], out))
        return self.runtime.download(out)

    def _run(self, record: Callable[[Program], None], fast: bool = True) -> None:
        record(p := Program(self.runtime, "fast" if fast else "strict"))
        self.runtime.load(p.variants)
        self.runtime.run(*p.launches)

    def _staged(self, offset: int, shape: tuple[int, ...], dtype: DType) -> Tensor:
        assert offset + math.prod(shape) * dtype.itemsize <= STAGING_BYTES
        return Tensor(self._staging.buffer, shape, dtype, offset)

    @cached_property
    def _staging(self) -> Tensor:
        return self.runtime.zeros((STAGING_BYTES,), UINT8)


def _pieces(length: int, size: int) -> list[slice]:
    return [slice(i * size, (i + 1) * size) for i in range(ceil_div(length, size))]
