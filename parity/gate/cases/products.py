"""The matrix products by themselves: cuBLASLt's, Hopper's and those on 4 bits."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.hopper_matmul import (
    NO_ADAPTER,
    Factors,
    adapted_matmul,
    matmul_swiglu_backward,
    matmul_swiglu_forward,
)
from gradgate.gpu.ops.lora import RANKS, lora_backward
from gradgate.gpu.ops.matmul import matmul
from gradgate.gpu.ops.nf4_matmul import Nf4Matrix, nf4_matmul
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import FLOAT32, UINT8, Tensor
from gradgate.oracle.ops.nf4 import quantize
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.nf4 import NF4_VALUES
from gradgate.parity.gate.cases.ops import OpCase
from gradgate.parity.samples import spread


@dataclass(frozen=True)
class FoldedCase(OpCase):
    """Hopper's products, on a layer whose widths are C and F. With `rank` 0 it has no adapter."""

    C: int = 72
    F: int = 264
    rank: int = 8
    sums: bool = True  # those that end in a sum
    swiglu: bool = True  # and those that end in SwiGLU

    def _record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        def random(*shape: int) -> Tensor:  # sums of these stay within SwiGLU's bend
            return p.runtime.tensor(spread(rng, shape) / 3, p.real)

        def adapter(n: int, turned: bool) -> Factors:
            if not self.rank:
                return NO_ADAPTER
            wide = random(n, self.rank) if turned else random(self.rank, n)
            return Factors(random(rows, self.rank), wide)

        rows, C, F = self.B * self.T, self.C, self.F
        x, widen, down = random(rows, C), random(2 * F, C), random(C, F)
        if self.swiglu:
            gate_up, y = matmul_swiglu_forward(p, x, widen, adapter(2 * F, True))
        else:
            y = random(rows, F)
        if self.sums:
            adapted_matmul(p, y, down, True, adapter(C, True), add=x)
        p.phase = "backward"
        if self.swiglu:
            matmul_swiglu_backward(p, x, down, adapter(F, False), gate_up)
        if self.sums:
            adapted_matmul(p, x, down, False, adapter(F, False), add=y)


@dataclass(frozen=True)
class LoraCase(OpCase):
    """Three adapters' backward, at each rank that the kernel takes."""

    widths: tuple[int, ...] = (520, 8, 264)

    def _record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        rows, n, widths = self.B * self.T, sum(self.widths), list(self.widths)
        p.phase, dy = "backward", self._upload(p, spread(rng, (rows, n)))
        for rank in RANKS:
            narrow = self._upload(p, spread(rng, (rows, rank * len(widths))))
            b, db = (p.runtime.tensor(spread(rng, (n, rank)), x) for x in (p.real, FLOAT32))
            lora_backward(p, dy, narrow, b, widths, 0.75, db, accumulate=rank > RANKS[0])


@dataclass(frozen=True)
class PackedCase(OpCase):
    """A 4-bit matrix's two products."""

    inputs: int = 192
    outputs: int = 136

    def _record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        rows, sizes = self.B * self.T, (self.inputs, self.outputs)
        x, dy = (self._upload(p, spread(rng, (rows, size))) for size in sizes)
        matrix = packed_matrix(p.runtime, spread(rng, (self.outputs, self.inputs)))
        nf4_matmul(p, x, matrix, True, add=dy)
        p.phase = "backward"
        nf4_matmul(p, dy, matrix, False)


def packed_matrix(runtime: Runtime, weight: Array) -> Nf4Matrix:
    stored, rows = quantize(weight), len(weight)
    packed = runtime.tensor(stored.packed.reshape(rows, -1), UINT8)
    scales = runtime.tensor(np.reshape(np.asarray(stored.scales), (rows, -1)), FLOAT32)
    return Nf4Matrix(packed, scales, runtime.tensor(NF4_VALUES, FLOAT32))


@dataclass(frozen=True)
class ProductCase(OpCase):
    """A linear layer's three products, on B matrices of T rows, large enough to be split."""

    inputs: int = 256
    outputs: int = 256

    def _record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        shapes = (self.T, self.inputs), (self.outputs, self.inputs), (self.T, self.outputs)
        arrays = [spread(rng, (self.B, *shape)) for shape in shapes]
        # Each sum over the inputs nearly cancels, so that a part which the split loses shows.
        arrays[0] += 30
        arrays[1] -= arrays[1].mean(axis=-1, keepdims=True)
        x, weight, dy = (p.runtime.tensor(array, p.real) for array in arrays)
        matmul(p, x, weight, transpose_b=True, add=dy)
        p.phase = "backward"
        matmul(p, dy, weight)
        matmul(p, dy, x, transpose_a=True, out=p.empty(*weight.shape, dtype=FLOAT32))
