"""Checks of NF4's encoding and decoding. Codes are below 256, so one that is off by one fails."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.ops import nf4 as gpu
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import FLOAT32, UINT8, Tensor
from gradgate.gpu.weights.quantized import QuantizedMatrices
from gradgate.oracle.ops import nf4
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import Precision
from gradgate.oracle.spec.nf4 import BLOCK, NEST, NF4_VALUES, NestedScales, Nf4
from gradgate.oracle.spec.parameters import Parameter
from gradgate.parity.compare import bounds
from gradgate.parity.compare.metric import Check, Origin
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.reference import Expected, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, OpSubject, Uploads

BY_BLOCK = {"values": "_", "scales": "S", "*": "S _"}


@reference(BY_BLOCK, as_stored=True)
def nf4_encode(weight: Array) -> Expected:
    stored = nf4.quantize(weight)
    return {"packed": stored.packed.reshape(len(weight), -1), "scales": np.asarray(stored.scales)}


@reference(lambda arguments: BY_BLOCK if arguments["out"].shape[1] == BLOCK else {}, as_stored=True)
def nf4_decode(packed: Array, scales: Array, out: Array) -> Expected:
    return {"out": nf4.dequantize(Nf4(out.shape, packed.ravel(), scales))}


@reference({}, as_stored=True)
def nf4_nest(scales: Array) -> Expected:
    nested = nf4.nest(scales)
    return {"codes": nested.codes, "absmax": nested.absmax, "offset": np.array([nested.offset])}


@reference({}, as_stored=True)
def nf4_unnest(codes: Array, absmax: Array, offset: Array, values: Array) -> Expected:
    return {"out": nf4.unnest(NestedScales(codes, absmax, float(offset[0]), values))}


def _round_trip(
    runtime: Runtime, precision: Precision, weight: Array, double: bool
) -> Iterator[Program]:
    """The two programs that encode a matrix as a model does on loading, and decode it."""
    p = Program(runtime, precision)
    matrices = QuantizedMatrices(runtime, [Parameter("weight", weight.shape)])
    yield matrices.encoding("weight", weight.astype(p.real), double)
    matrices.decode(p, "weight", p.empty(*weight.shape))
    yield p


def _encode(p: Program, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Encodes whole blocks. Returns the codes, the scales and NF4's values."""
    blocks, values = weight.shape[0], p.runtime.tensor(NF4_VALUES, FLOAT32)
    packed, scales = p.empty(blocks, BLOCK // 2, dtype=UINT8), p.empty(blocks, dtype=FLOAT32)
    gpu.nf4_encode(p, weight, values, packed, scales)
    return packed, scales, values


@dataclass(frozen=True)
class Nf4Case(OpCase):
    """Double quantisation of a (T,C) matrix that has blocks of zeros, outliers and ties."""

    C: int = BLOCK

    def programs(self, runtime: Runtime, precision: Precision, seed: int = 0) -> Iterator[Program]:
        weight = np.random.default_rng(seed).normal(size=(self.T, self.C)).astype(np.float32)
        zeros, constant, outlier, midpoints = weight.reshape(-1)[: 4 * BLOCK].reshape(4, BLOCK)
        zeros[:], constant[:], outlier[9] = 0, 0.3, -20
        midpoints[:] = np.resize([1, *(NF4_VALUES[:-1] + NF4_VALUES[1:]) / 2], BLOCK)
        return _round_trip(runtime, precision, weight * self.magnitude, double=True)

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        """Encodes one block that holds a NaN, for `other_checks`."""
        _encode(p, p.runtime.tensor([np.where(np.arange(BLOCK) == 9, np.nan, 1)], p.real))

    def other_checks(self, runtime: Runtime, precision: Precision) -> list[Check]:
        """Checks that a NaN stays one. No reference can expect that, since NaN always fails."""
        run_once(p := self.program(runtime, precision))
        scale = runtime.download(p.calls[0].arguments["scales"])[0]
        error, origin = 0 if np.isnan(scale) else np.inf, Origin("nf4_encode", 0, "loading")
        detail = f"a block with a NaN has the scale {scale}"
        return [Check("nf4_encode.nan", error, bounds.GATE, detail, origin=origin)]


class Quantization(OpSubject):
    def strategy(self, draw: Draw) -> Inputs:
        rows = draw.size(300, BLOCK // gpu.RUN, NEST)
        weight = draw.values(rows, draw.size(2 * BLOCK + gpu.RUN, BLOCK, step=gpu.RUN), odds=2)
        return {"weight": weight, "double": draw.one_in(2)}

    def programs(self, runtime: Runtime, precision: Precision, x: Inputs) -> Iterator[Program]:
        return _round_trip(runtime, precision, x["weight"], x["double"])

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        return [{"weight": make.rows(BLOCK)}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        weight = up.real("weight")
        gpu.nf4_decode(p, *_encode(p, weight), p.empty(*weight.shape))


CASES = [
    Nf4Case("nf4", B=1, T=87, C=200),  # the last block and the last nest are partial
    Nf4Case("nf4-huge", B=1, T=300, C=200, magnitude=256),
]
SUBJECTS = {"nf4": Quantization()}

bug = partial(Bug.of, file="kernels/nf4.cu", case="nf4", op="nf4_encode")
BUGS = [
    bug("nf4-hides-nan", Kind.TERM, "absmax += across_lanes<Sum, BLOCK / RUN>(sum(x * 0));", ""),
    bug("nf4-table-barrier", Kind.BARRIER, "__syncthreads();", "", before="for (int r",
        op="nf4_decode"),
    bug("nf4-offset-barrier", Kind.BARRIER, "__syncthreads();", "", before="if (threadIdx",
        op="nf4_nest", precisions=("strict",)),
    bug("nf4-nest-offset", Kind.TERM, "scales[b] - *offset", "scales[b]", op="nf4_nest",
        check="nf4_nest.codes"),
    bug("nf4-first-nest-only", Kind.INDEX, "absmax[blockIdx.x]) +", "absmax[0]) +",
        op="nf4_unnest"),
    bug("nf4-nibbles-exchanged", Kind.INDEX, "4 * (i ^ 1)", "4 * i", file="kernels/nf4.cuh",
        check="nf4_decode.out"),
]  # fmt: skip
