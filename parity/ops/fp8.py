"""Checks of FP8's quantiser, whose codes and scales must equal the oracle's."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.ops import fp8 as gpu
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import Tensor
from gradgate.oracle.ops import fp8
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import Precision
from gradgate.oracle.spec.fp8 import BLOCK, E4M3, LARGEST, Fp8
from gradgate.parity.compare import bounds
from gradgate.parity.compare.metric import LEAST_SCALE, Check, Origin
from gradgate.parity.samples import HUGE, spread, uniform
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.reference import Expected, Versus, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, OpSubject, Uploads

BY_TILE = {"scales": "F1 F", "t_scales": "F1 F", "*": "F F"}

AXIS_NAMES = {"codes": ("tokens", "channel"), "scales": ("block", "tokens")}


def exactly(matrix: Fp8, prefix: str = "") -> dict[str, Versus]:
    """A matrix's two results, which must be equal to the bit."""
    return {
        prefix + name: Versus(x.astype(float), bounds.COPY, float(x.max()) or LEAST_SCALE)
        for name, x in matrix._asdict().items()
    }


@reference(BY_TILE, as_stored=True)
def fp8_quantize(x: Array, scaling: gpu.Scaling | None, transposed: bool) -> Expected:
    own = exactly(fp8.quantize(x, scaling == "tiles")) if scaling else {}
    return own | (exactly(fp8.quantize(x.T, tiled=True), "t_") if transposed else {})


@reference(BY_TILE, as_stored=True)
def fp8_transpose(codes: Array, scales: Array, written: Mapping[str, Array]) -> Expected:
    turned, C = fp8.transpose(Fp8(codes, scales)), len(written["t_codes"])
    return exactly(Fp8(turned.codes[:C], turned.scales[:, :C]), "t_")


@reference(BY_TILE)
def fp8_decode(codes: Array, scales: Array, out: Array) -> Expected:
    return {"out": fp8.dequantize(Fp8(codes, scales))[:, : out.shape[1]]}


def _round_trip(p: Program, x: Tensor) -> None:
    gpu.fp8_transpose(p, gpu.fp8_quantize(p, x, "blocks", transposed=True).matrix, x.shape[1])
    tiled = gpu.fp8_quantize(p, x, "tiles").matrix
    gpu.fp8_transpose(p, tiled, x.shape[1])
    gpu.fp8_decode(p, tiled, p.empty(*x.shape))


@dataclass(frozen=True)
class Fp8Case(OpCase):
    """A (T,C) matrix of values from 2⁻²⁰ on, with zeros, outliers and ties. Also from float32."""

    C: int = BLOCK

    def programs(self, runtime: Runtime, precision: Precision, seed: int = 0) -> Iterator[Program]:
        rng = np.random.default_rng(seed)
        x = spread(rng, (self.T, self.C)) * 2 ** uniform(rng, (self.T, self.C), -20, 0)
        x *= self.magnitude * 2 ** uniform(rng, (self.T, 1), -6, 0)
        grid = np.arange(0x7F, dtype=np.uint8).view(E4M3).astype(float)
        x[0], x[1], x[2, :BLOCK] = 0, 2.0**-120, [-LARGEST, LARGEST, *(grid[1:] + grid[:-1]) / 2]
        for own in (precision, "strict"):
            p = Program(runtime, own)
            _round_trip(p, runtime.tensor(x, p.real))
            yield p

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        """Quantises and decodes blocks that hold a NaN and an infinity, for `other_checks`."""
        x = p.runtime.tensor([[np.nan, 1], [np.inf, 1]], p.real)
        gpu.fp8_decode(p, gpu.fp8_quantize(p, x, "blocks").matrix, p.empty(2, 2))

    def other_checks(self, runtime: Runtime, precision: Precision) -> list[Check]:
        """Checks that what is not finite stays so, or a bad step would not be skipped."""
        run_once(p := self.program(runtime, precision))
        decoded = runtime.download(p.calls[1].arguments["out"])[:, 0].astype(float)
        error, detail = np.inf if np.isfinite(decoded).any() else 0, f"NaN, inf became {decoded}"
        origin = Origin("fp8_quantize", 0, "forward")
        return [Check("fp8_quantize.nan", error, bounds.GATE, detail, origin=origin)]


class Quantization(OpSubject):
    fp8 = True

    def strategy(self, draw: Draw) -> Inputs:
        return {"x": draw.values(draw.size(300, 8, BLOCK), draw.size(300, 8, BLOCK), odds=2)}

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        return [{"x": make.rows(C)}]

    def far_examples(self, make: Maker, C: int) -> list[Inputs]:
        """The last row's place in a tile depends on the batch, so nothing is transposed."""
        return [{"x": make.rows(C), "by_row": True}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        values = up.real("x")
        if x.get("by_row"):
            gpu.fp8_decode(p, gpu.fp8_quantize(p, values, "blocks").matrix, p.empty(*values.shape))
        else:
            _round_trip(p, values)


CASES = [
    Fp8Case("fp8", B=1, T=139, C=264, fp8=True),
    Fp8Case("fp8-odd-huge", B=1, T=131, C=133, magnitude=HUGE, fp8=True),
]
SUBJECTS = {"fp8": Quantization()}

bug = partial(Bug.of, file="kernels/fp8.cu", case="fp8", op="fp8_quantize")
BUGS = [
    bug("fp8-transpose-barrier", Kind.BARRIER, "__syncthreads();", ""),
    bug("fp8-one-row-scales-the-tile", Kind.NUMERICS, "fmaxf(tile_amax, amax[i])", "amax[i]"),
    bug("fp8-signed-amax", Kind.SIGN, "fabsf(x[i])", "x[i]", file="kernels/fp8.cuh"),
    bug("fp8-codes-exchanged", Kind.INDEX, "to_e4m3(a) | to_e4m3(b) << 8",
        "to_e4m3(b) | to_e4m3(a) << 8", file="kernels/fp8_ptx.cuh", needs_emulator=True),
    bug("ptx-codes-exchanged", Kind.INDEX, "low, %2, %1;", "low, %1, %2;",
        file="kernels/fp8_ptx.cuh", needs_gpu=True),
    bug("fp8-transposed-unscaled", Kind.TERM, " * shares[i]", "", op="fp8_transpose"),
    bug("fp8-decoded-unscaled", Kind.TERM, " * scales[own.scale(i)]);", ");", op="fp8_decode"),
]  # fmt: skip
