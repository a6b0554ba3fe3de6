"""The two things that a runtime can run: one of our kernels, or a plain matmul."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradgate.gpu.sources import Variant, signatures, waiting_kernels
from gradgate.gpu.tensor import BFLOAT16, FLOAT32, FLOAT64, INT32, UINT8, DType, Tensor

Argument = Tensor | int | float | None

_SCALARS: dict[str, Any] = {"int": np.int32, "i64": np.int64, "float": np.float32}
TENSOR_MAP = "TensorMap"  # a parameter that Hopper's TMA reads: a matrix, or a batch of them
MAPPED = (BFLOAT16, UINT8)  # it moves two of FP8's codes as one bfloat16


@dataclass(frozen=True, eq=False)
class KernelLaunch:
    variant: Variant
    name: str
    grid: tuple[int, int]
    block: int
    shared_bytes: int
    arguments: dict[str, Argument]

    def __post_init__(self) -> None:
        """Check the arguments against the kernel's own signature."""
        parameters = signatures(self.variant.file)[self.name]
        if set(self.arguments) != {parameter.name for parameter in parameters}:
            raise TypeError(f"{self.name} takes {[parameter.name for parameter in parameters]}.")
        real = BFLOAT16 if ("FAST", 1) in self.variant.defines else FLOAT32
        dtypes = {"real": real, "float": FLOAT32, "double": FLOAT64, "int": INT32, "u8": UINT8}
        for name, type_, pointer, _ in parameters:
            value = self.arguments[name]
            if pointer:
                fits = value is None or (isinstance(value, Tensor) and value.dtype == dtypes[type_])
            elif type_ == TENSOR_MAP:
                fits = value is None or (isinstance(value, Tensor) and value.dtype in MAPPED)
            elif type_ == "float":
                fits = isinstance(value, int | float)
            else:
                fits = isinstance(value, int) and 0 <= value <= np.iinfo(_SCALARS[type_]).max
            if not fits:
                raise TypeError(f"{self.name} needs {name} as {type_}{'*' * pointer}, not {value}.")

    @property
    def form(self) -> tuple[object, ...]:
        """A key that is equal for launches that run the same code on the same shapes."""
        shapes = (x.shape if isinstance(x, Tensor) else x for x in self.arguments.values())
        return (self.variant, self.name, self.grid, self.block, *shapes)

    @property
    def waits(self) -> bool:
        """Whether it waits for earlier kernels by itself, and so may be started before they end."""
        return self.name in waiting_kernels(self.variant.file)

    def accesses(self) -> list[tuple[Tensor, bool]]:
        """List each tensor, and whether it is written."""
        return [
            (tensor, not parameter.const)
            for parameter in signatures(self.variant.file)[self.name]
            if isinstance(tensor := self.arguments[parameter.name], Tensor)
        ]

    def values(
        self,
        encode: Callable[[int, tuple[int, ...]], bytes],
        address: Callable[[Tensor], int] = lambda tensor: tensor.address,
    ) -> tuple[Any, ...]:
        """Convert the arguments for the kernel. `encode` makes a TensorMap's bytes."""
        values: list[Any] = []
        for name, type_, _, _ in signatures(self.variant.file)[self.name]:
            value = self.arguments[name]
            if isinstance(value, int | float):
                values.append(_SCALARS[type_](value))
            elif type_ == TENSOR_MAP:
                encoded = encode(address(value), _mapped_shape(value)) if value else b""
                values.append(np.frombuffer(encoded.ljust(128, b"\0"), [("map", np.uint64, 16)]))
            else:
                values.append(np.uint64(0 if value is None else address(value)))
        return tuple(values)


def _mapped_shape(tensor: Tensor) -> tuple[int, ...]:
    *others, columns = (1, *tensor.shape)[-3:]
    return *others, columns * tensor.dtype.itemsize // BFLOAT16.itemsize


@dataclass(frozen=True)
class MatmulProblem:
    """The sizes and types of out = a b (+ add): batched, row-major, and accumulated in float32.

    If `split` (3xTF32), the operands hold three tf32 parts for each float32, and k counts those.
    """

    batch: int
    m: int
    n: int
    k: int
    transpose_a: bool
    transpose_b: bool
    dtype: DType
    out_dtype: DType
    adds: bool
    in_place: bool
    alignment: int
    split: bool = False

    @property
    def flops(self) -> int:
        """The useful operations, without the extra ones of a split."""
        return 2 * self.batch * self.m * self.n * self.k // (3 if self.split else 1)


@dataclass(frozen=True, eq=False)
class MatmulLaunch:
    form: MatmulProblem
    a: Tensor
    b: Tensor
    add: Tensor | None
    out: Tensor
    workspace: Tensor | None

    name = "matmul"

    def accesses(self) -> list[tuple[Tensor, bool]]:
        """List each tensor, and whether it is written."""
        reads = [(x, False) for x in (self.a, self.b, self.add) if x is not None]
        return reads + [(x, True) for x in (self.out, self.workspace) if x is not None]


Launch = KernelLaunch | MatmulLaunch
