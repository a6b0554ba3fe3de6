"""Checks of the matmul with a 4-bit matrix, portable and on Hopper."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import nf4_matmul as gpu
from gradgate.gpu.ops.hopper_matmul import ROWS, RUN
from gradgate.gpu.ops.nf4_matmul import Nf4Matrix
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import FLOAT32, UINT8, Tensor
from gradgate.oracle.ops import nf4
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.nf4 import BLOCK, NF4_VALUES, Nf4
from gradgate.parity.compare.metric import Check
from gradgate.parity.ops.matmul import left_slopes
from gradgate.parity.samples import HUGE, spread
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.reference import Axes, Expected, added, reference
from gradgate.parity.spec.rounding import Rounding, exact
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, OpSubject, Uploads

DECODED_ROWS = 128  # of the matrix, at a time

AXIS_NAMES = {"*": ("tokens", "channel")}


def _nf4_axes(arguments: Mapping[str, Any]) -> Axes:
    weights, out = ("S _", "S S") if arguments["transpose_b"] else ("_ _", "S _")
    return {"a": "S _", "packed": weights, "scales": weights, "*": out}


@reference(_nf4_axes)
def nf4_matmul(
    a: Array,
    packed: Array,
    scales: Array,
    transpose_b: bool,
    add: Array | None,
    rounding: Rounding = exact,
) -> Expected:
    """The op rounds the decoded weights."""
    out = np.zeros((len(a), len(packed) if transpose_b else 2 * packed.shape[1]), a.dtype)
    scales = scales.reshape(len(packed), -1)
    for first in range(0, len(packed), DECODED_ROWS):
        rows = slice(first, first + DECODED_ROWS)
        shape = len(packed[rows]), 2 * packed.shape[1]
        b = rounding(nf4.dequantize(Nf4(shape, packed[rows].ravel(), scales[rows].ravel())))
        if transpose_b:
            out[:, rows] = a @ b.T
        else:
            out += a[:, rows] @ b
    return {"out": added(add, out)}


@dataclass(frozen=True)
class Nf4MatmulCase(OpCase):
    """A 4-bit matrix's two matmuls, forward and backward."""

    inputs: int = 192
    outputs: int = 136
    weights: float = 1  # their deviation

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        x, dy = (self.random(p, rng, width) for width in (self.inputs, self.outputs))
        matrix = packed_matrix(p.runtime, spread(rng, (self.outputs, self.inputs), self.weights))
        gpu.nf4_matmul(p, x, matrix, True, add=dy)
        p.phase = "backward"
        gpu.nf4_matmul(p, dy, matrix, False)


def packed_matrix(runtime: Runtime, weight: Array) -> Nf4Matrix:
    stored, rows = nf4.quantize(weight), len(weight)
    packed = runtime.tensor(stored.packed.reshape(rows, -1), UINT8)
    scales = runtime.tensor(np.reshape(np.asarray(stored.scales), (rows, -1)), FLOAT32)
    return Nf4Matrix(packed, scales, runtime.tensor(NF4_VALUES, FLOAT32))


class Nf4Matmul(OpSubject):
    """The matmul with `weight`, which the oracle quantises first."""

    hopper = "also"

    def strategy(self, draw: Draw) -> Inputs:
        m, transposed = draw.size(270, 16, 64, ROWS), draw.one_in(2)
        shape = draw.size(530, BLOCK, 128, 256, step=RUN), draw.size(9 * BLOCK, step=BLOCK)
        n, k = shape if transposed else shape[::-1]
        x = {"a": draw.values(m, k), "weight": draw.values(*shape, odds=3)}
        x |= {"add": draw.values(m, n)} if draw.one_in(2) else {}
        return x | {"transpose_b": transposed}

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        weight, dy = make.fixed(C, BLOCK), make.rows(C)
        forward = {"a": make.rows(BLOCK), "weight": weight, "transpose_b": True, "add": dy}
        return [forward, {"a": dy, "weight": weight, "transpose_b": False}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        matrix = packed_matrix(p.runtime, x["weight"])
        gpu.nf4_matmul(p, up.real("a"), matrix, x["transpose_b"], up.real("add"))

    def differences(self, x: Inputs) -> list[Check]:
        stored = nf4.quantize(x["weight"])
        packed, scales = stored.packed.reshape(len(x["weight"]), -1), np.asarray(stored.scales)
        x = {**x, "packed": packed, "scales": scales, "rounding": exact}
        return left_slopes("nf4_matmul", x)


_PORTABLE = Nf4MatmulCase("nf4-products", B=1, T=133, inputs=320, hopper=False, processors=4)
_HUGE = replace(_PORTABLE, name="nf4-products-huge", T=5, inputs=64, weights=30, magnitude=HUGE)
_WHOLE_TILES = replace(_PORTABLE, name="nf4-products-whole-tiles", T=256, inputs=128, outputs=256)
CASES = [
    _PORTABLE,
    _HUGE,
    replace(_HUGE, name="hopper-nf4-products-huge", hopper=True),
    replace(_PORTABLE, name="hopper-nf4-products", outputs=264, hopper=True, processors=3),
    _WHOLE_TILES,
    replace(_WHOLE_TILES, name="hopper-nf4-products-whole-tiles", hopper=True),
    replace(_PORTABLE, name="nf4-products-one-more-row", T=129, inputs=64, outputs=8),
    replace(_PORTABLE, name="nf4-products-wide", T=1, inputs=64, outputs=32_904, processors=16),
]
SUBJECTS = {"nf4-matmul": Nf4Matmul()}

bug = partial(Bug.of, file="kernels/nf4_matmul.cu", case="nf4-products", op="nf4_matmul")
BUGS = [
    bug("nf4-product-barrier", Kind.BARRIER, "__syncthreads();", ""),
    bug("nf4-product-first-half-twice", Kind.INDEX, "[32 * half + TILE * t]", "[TILE * t]"),
    bug("nf4-sum-misses-last-part", Kind.SHORT, "block <= last", "block < last"),
    bug("hopper-nf4-wrong-inner-indices", Kind.INDEX, "].across(0, i / 2)", "].across(0, i / 4)",
        file="kernels/hopper_nf4_matmul.cu", case="hopper-nf4-products"),
    bug("hopper-nf4-slot-released", Kind.EARLY,
        "wgmma_wait<0>(); fence_operand(sums[0]), fence_operand(sums[1]); "
        "shared.pipeline.release(item++);",
        "shared.pipeline.release(item++); wgmma_wait<0>();", file="kernels/hopper_nf4_matmul.cu",
        case="hopper-nf4-products"),
    bug("codes-neighbours-scale", Kind.INDEX, "scale[1] * lut", "scale[0] * lut",
        file="kernels/nf4_matmul.cuh"),
    bug("nf4-too-few-parts", Kind.STRAY, "blocks + tiles - 1", "blocks", file="ops/nf4_matmul.py",
        check="launch"),
]  # fmt: skip
