"""Contiguous arrays on a device."""

import math
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from gradgate.oracle.spec.config import Precision

DType = np.dtype[Any]

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
INT32: DType = np.dtype(np.int32)
UINT8: DType = np.dtype(np.uint8)

ALIGNMENT = 256  # of all memory, in bytes
WIDEST_ACCESS = 16  # the bytes that a thread moves at a time


def real_dtype(precision: Precision) -> DType:
    """What the kernels call `real`: the type of activations and of the weights in matmuls."""
    return FLOAT32 if precision == "strict" else BFLOAT16


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def aligned(nbytes: int) -> int:
    return ALIGNMENT * ceil_div(nbytes, ALIGNMENT)


@dataclass(eq=False)
class Memory:
    """An allocation or a part of one, at a multiple of ALIGNMENT. It is freed with its `owner`."""

    address: int
    nbytes: int
    owner: object


@dataclass(eq=False)
class Buffer:
    """The bytes behind a tensor and its views. A temporary has no memory until it is placed."""

    nbytes: int
    memory: Memory | None = None


@dataclass(frozen=True)
class Tensor:
    """A contiguous view of a buffer. Only its first axis can be indexed, so it has no strides."""

    buffer: Buffer
    shape: tuple[int, ...]
    dtype: DType
    offset: int = 0

    @classmethod
    def unplaced(cls, shape: tuple[int, ...], dtype: DType) -> "Tensor":
        return cls(Buffer(math.prod(shape) * dtype.itemsize), shape, dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def address(self) -> int:
        if self.buffer.memory is None:
            raise RuntimeError("This tensor has no memory yet.")
        return self.buffer.memory.address + self.offset

    def overlaps(self, other: "Tensor") -> bool:
        """Whether both are views of one buffer that share any bytes."""
        return self.buffer is other.buffer and (
            -self.nbytes < self.offset - other.offset < other.nbytes
        )

    def reshape(self, *shape: int) -> "Tensor":
        known = math.prod(n for n in shape if n != -1)
        shape = tuple(self.size // known if n == -1 else n for n in shape)
        if math.prod(shape) != self.size:
            raise ValueError(f"Cannot view {self.shape} as {shape}.")
        return replace(self, shape=shape)

    def __getitem__(self, index: int | slice) -> "Tensor":
        rows = range(self.shape[0])[index]
        if isinstance(rows, int):
            first, shape = rows, self.shape[1:]
        elif rows.step == 1:
            first, shape = rows.start, (len(rows), *self.shape[1:])
        else:
            raise ValueError("A strided view would not be contiguous.")
        return replace(self, shape=shape, offset=self.offset + first * self.nbytes // self.shape[0])


def expect_shape(shape: tuple[int, ...], *tensors: Tensor | None) -> None:
    """Raise unless each tensor has this shape. Optional tensors may be None."""
    for tensor in tensors:
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"Expected a tensor of shape {shape}, not {tensor.shape}.")
