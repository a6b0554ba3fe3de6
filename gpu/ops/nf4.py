"""NF4: quantising a matrix once, when it is loaded, and dequantising it for each use."""

from typing import NamedTuple

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.contract import expect_aligned
from gradgate.gpu.tensor import Tensor, ceil_div, expect_shape
from gradgate.oracle.spec.nf4 import BLOCK, NEST

THREADS = NEST
RUN, RUNS_DECODED = 8, 4  # as in run.cuh and nf4.cu


class Nested(NamedTuple):
    """Doubly quantised scales, as in `oracle.spec.nf4.NestedScales`."""

    codes: Tensor
    absmax: Tensor
    offset: Tensor
    values: Tensor


@op
def nf4_encode(p: Program, weight: Tensor, values: Tensor, packed: Tensor, scales: Tensor) -> None:
    """weight (blocks,BLOCK) -> `packed` and `scales`. Padding a block with zeros is harmless."""
    expect_shape((scales.size, BLOCK), weight)
    expect_shape((scales.size, BLOCK // 2), packed)
    expect_shape((16,), values)
    expect_aligned(weight, packed)
    runs, tensors = weight.size // RUN, {"weight": weight, "packed": packed, "scales": scales}
    blocks = ceil_div(runs, THREADS)
    p.launch(p.variant("nf4"), "nf4_encode", blocks, THREADS, values=values, runs=runs, **tensors)


@op
def nf4_decode(p: Program, packed: Tensor, scales: Tensor, values: Tensor, out: Tensor) -> None:
    expect_shape((ceil_div(out.size, BLOCK), BLOCK // 2), packed)
    expect_shape(packed.shape[:1], scales)
    expect_shape((16,), values)
    expect_aligned(packed, out)
    if out.size % RUN:
        raise ValueError(f"{out.size} weights are not whole runs of {RUN}.")
    runs, tensors = out.size // RUN, {"packed": packed, "scales": scales, "out": out}
    blocks = ceil_div(runs, THREADS * RUNS_DECODED)
    p.launch(p.variant("nf4"), "nf4_decode", blocks, THREADS, values=values, runs=runs, **tensors)


@op
def nf4_nest(p: Program, scales: Tensor, nested: Nested) -> None:
    """Quantises the scales into `nested`, whose `values` are given (double quantisation)."""
    kernels, blocks = p.variant("nf4"), scales.size
    p.launch(kernels, "nf4_offset", 1, THREADS, scales=scales, offset=nested.offset, blocks=blocks)
    _launch(p, "nf4_nest", scales, nested)


@op
def nf4_unnest(p: Program, nested: Nested, out: Tensor | None = None) -> Tensor:
    """Returns the scales that `nested` encodes."""
    scales = out or p.empty(nested.codes.size, dtype=nested.absmax.dtype)
    _launch(p, "nf4_unnest", scales, nested)
    return scales


def _launch(p: Program, kernel: str, scales: Tensor, nested: Nested) -> None:
    nests, tensors = ceil_div(scales.size, NEST), {"scales": scales, **nested._asdict()}
    expect_shape(scales.shape, nested.codes)
    expect_shape((nests,), nested.absmax)
    expect_shape((256,), nested.values)
    p.launch(p.variant("nf4"), kernel, nests, THREADS, blocks=scales.size, **tensors)
