"""Quantising to FP8, transposing it and decoding it."""

from collections.abc import Mapping
from enum import IntFlag
from typing import Literal, NamedTuple

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.launches import Argument
from gradgate.gpu.ops.contract import expect_aligned
from gradgate.gpu.tensor import FLOAT32, UINT8, WIDEST_ACCESS, Tensor, ceil_div, expect_shape
from gradgate.oracle.spec.fp8 import BLOCK

THREADS, RUN = 256, 8  # as in fp8.cu

Scaling = Literal["blocks", "tiles"]


class Fp8Matrix(NamedTuple):
    """codes (rows, blocks · BLOCK) and scales (blocks, rows), as in fp8.cuh."""

    codes: Tensor
    scales: Tensor

    @classmethod
    def empty(cls, p: Program, rows: int, columns: int) -> "Fp8Matrix":
        blocks = ceil_div(columns, BLOCK)
        return cls(p.empty(rows, blocks * BLOCK, dtype=UINT8), p.empty(blocks, rows, dtype=FLOAT32))

    def expect(self, rows: int, columns: int) -> None:
        blocks = ceil_div(columns, BLOCK)
        expect_shape((rows, blocks * BLOCK), self.codes)
        expect_shape((blocks, rows), self.scales)
        expect_aligned(self.codes)


class Forms(IntFlag):
    """How an op is to write a result: as `real`, in FP8 for the matmul that follows, or both."""

    VALUES = 1
    CODES = 2
    BOTH = 3


class Output(NamedTuple):
    """fp8.cuh's `Output`. The forms that are not written are None."""

    values: Tensor | None
    codes: Tensor | None = None
    scales: Tensor | None = None

    @classmethod
    def of(cls, p: Program, name: str, x: Tensor | None, forms: int, step: int = 0) -> "Output":
        """Lets the op being recorded write its result `name` in these forms, if x is whole blocks.

        `p.codes` then has x's FP8. Without its values, x only stands for that. Where the kernel
        writes a row in parts, `step` is their width, which must be whole blocks too.
        """
        if not x or not forms & Forms.CODES or (step or x.shape[1]) % BLOCK:
            return cls(x)
        p.codes[x] = codes, scales = Fp8Matrix.empty(p, *x.shape)
        p.calls[-1].results |= {f"{name}_codes": codes, f"{name}_scales": scales}
        p.calls[-1].codes[codes] = scales
        return cls(x if forms & Forms.VALUES else None, codes, scales)

    @property
    def forms(self) -> int:
        if not self.codes:
            return Forms.VALUES.value
        return Forms.BOTH.value if self.values else Forms.CODES.value

    def arguments(self, name: str) -> dict[str, Argument]:
        return dict(zip((name, f"{name}_codes", f"{name}_scales"), self, strict=True))


def output_arguments(
    outputs: Mapping[str, Output], *others: str
) -> tuple[dict[str, Argument], dict[str, int]]:
    """A kernel's arguments and macros for its outputs. `others` are the rest of its file's."""
    arguments = {k: x for name, own in outputs.items() for k, x in own.arguments(name).items()}
    every = dict.fromkeys(others, Output(None)) | dict(outputs)
    return arguments, {f"{name.upper()}_FORMS": own.forms for name, own in every.items()}


class Quantized(NamedTuple):
    """A matrix and its tiled transpose, each if it was asked for."""

    codes: Tensor | None = None
    scales: Tensor | None = None
    t_codes: Tensor | None = None
    t_scales: Tensor | None = None

    @property
    def matrix(self) -> Fp8Matrix:
        assert self.codes and self.scales
        return Fp8Matrix(self.codes, self.scales)

    @property
    def transpose(self) -> Fp8Matrix:
        assert self.t_codes and self.t_scales
        return Fp8Matrix(self.t_codes, self.t_scales)


@op
def fp8_quantize(
    p: Program,
    x: Tensor,
    scaling: Scaling | None,
    transposed: bool = False,
    into: Fp8Matrix | None = None,
) -> Quantized:
    """Quantises x with this `scaling`, if it has one, and in the same pass its transpose."""
    rows, C = x.shape
    own = (into or Fp8Matrix.empty(p, rows, C)) if scaling else None
    if own:
        own.expect(rows, C)
    transpose = Fp8Matrix.empty(p, C, rows) if transposed else None
    result = Quantized(*(own or (None, None)), *(transpose or (None, None)))
    _launch(p, "fp8_quantize", rows, C, x=x, tiled=scaling == "tiles", **result._asdict())
    return result


@op
def fp8_transpose(p: Program, matrix: Fp8Matrix, C: int) -> Quantized:
    """Returns the tiled transpose of a matrix of C columns."""
    matrix.expect(rows := matrix.codes.shape[0], C)
    t_codes, t_scales = Fp8Matrix.empty(p, C, rows)
    _launch(p, "fp8_transpose", rows, C, t_codes=t_codes, t_scales=t_scales, **matrix._asdict())
    return Quantized(t_codes=t_codes, t_scales=t_scales)


@op
def fp8_decode(p: Program, matrix: Fp8Matrix, out: Tensor) -> None:
    matrix.expect(*out.shape)
    _launch(p, "fp8_decode", *out.shape, x=out, **matrix._asdict())


def _launch(p: Program, kernel: str, rows: int, C: int, /, **arguments: Argument) -> None:
    x = arguments.get("x")
    aligned = not isinstance(x, Tensor) or not (C % RUN or x.offset % WIDEST_ACCESS)
    kernels = p.variant("fp8", ALIGNED=int(aligned))
    tiles = ceil_div(rows, BLOCK) * ceil_div(C, BLOCK)
    p.launch(kernels, kernel, tiles, THREADS, rows=rows, C=C, **arguments)
