"""LayerNorm, followed by any number of token shifts."""

from dataclasses import replace
from typing import NamedTuple

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.carried_state import NO_CARRY, CarriedState
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.ops.reduce_partials import sum_partials
from gradgate.gpu.ops.row_blocks import RowBlocks
from gradgate.gpu.sources import Variant
from gradgate.gpu.tensor import FLOAT32, WIDEST_ACCESS, Tensor, ceil_div, expect_shape
from gradgate.oracle.spec.errors import GradgateError

MAX_WIDTH = 4096  # one block holds a row
GROUP = 4  # the forward takes up to this many rows at a time


class NormResult(NamedTuple):
    y: Tensor
    stats: Tensor


@op
def norm_shift_forward(
    p: Program, x: Tensor, positions: Tensor, vectors: Tensor, carry: CarriedState = NO_CARRY
) -> NormResult:
    """x (rows,C); vectors: weight, bias, then each shift's mix -> y (max(shifts, 1),rows,C)."""
    blocks, kernels, outputs = _plan(p, x, positions, vectors, carry)
    blocks = replace(blocks, chosen_height=_forward_height(blocks.rows, vectors.shape[0] > 2))
    result = NormResult(p.empty(outputs, *x.shape), p.empty(blocks.rows, 2, dtype=FLOAT32))
    p.launch(
        kernels,
        "norm_shift_forward",
        blocks.count,
        blocks.row_threads,
        x=x,
        positions=positions,
        vectors=vectors,
        before=carry.before,
        after=carry.after,
        T=positions.shape[-1],
        **result._asdict(),
        **blocks.arguments,
    )
    return result


@op
def norm_shift_backward(
    p: Program,
    dy: Tensor,
    dresidual: Tensor | None,
    x: Tensor,
    positions: Tensor,
    vectors: Tensor,
    stats: Tensor,
    dvectors: Tensor | None,
    accumulate: bool,
    carry: CarriedState = NO_CARRY,
) -> Tensor:
    """Returns dx + dresidual."""
    blocks, kernels, outputs = _plan(p, x, positions, vectors, carry)
    blocks = replace(blocks, chosen_height=_backward_height(blocks, outputs))
    expect_shape((outputs, *x.shape), dy)
    expect_shape(x.shape, dresidual)
    expect_shape((blocks.rows, 2), stats)
    expect_aligned(dy, dresidual)
    dx, partial = p.empty(*x.shape), blocks.partial_sums(p, vectors)
    p.launch(
        kernels,
        "norm_shift_backward",
        blocks.count,
        blocks.row_threads,
        dy=dy,
        dresidual=dresidual,
        x=x,
        positions=positions,
        vectors=vectors,
        stats=stats,
        before=carry.before,
        dafter=carry.dafter,
        dx=dx,
        dbefore=carry.dbefore,
        partial=partial,
        T=positions.shape[-1],
        **blocks.arguments,
    )
    if dvectors:
        sum_partials(p, partial, dvectors, accumulate)
    return dx


def _plan(
    p: Program, x: Tensor, positions: Tensor, vectors: Tensor, carry: CarriedState
) -> tuple[RowBlocks, Variant, int]:
    shifts, C = vectors.shape[0] - 2, vectors.shape[1]
    if C > MAX_WIDTH:
        raise GradgateError(f"The kernels take widths up to {MAX_WIDTH}, not {C}.")
    if shifts < 0:
        raise ValueError("The vectors must begin with the norm's weight and bias.")
    expect_shape((positions.size, C), x)
    expect_aligned(x, vectors)
    carry.expect_shape(positions.shape[0], C)
    if carry.in_use and (carry.learnt or not (shifts and carry.after and carry.dafter)):
        raise ValueError("A carry needs a shift, `after` and `dafter`, and cannot be learnt.")
    blocks = RowBlocks(positions.size, C, WIDEST_ACCESS // p.real.itemsize)
    expect_multiple(blocks.channels, C)
    max_threads = next(limit for limit in (256, 512, 1024) if blocks.row_threads <= limit)
    sizes = {"SHIFTS": shifts, "CHANNELS": blocks.channels, "MAX_THREADS": max_threads}
    return blocks, p.variant("norm_shift", CARRY=int(carry.in_use), **sizes), max(shifts, 1)


def _forward_height(rows: int, shifted: bool) -> int:
    """Returns a block's rows: whole groups, counting the row before it, which a shift needs."""
    return GROUP * min(max(rows // 1024, 1), 4) - shifted


def _backward_height(blocks: RowBlocks, outputs: int) -> int:
    """Returns a block's rows: about one wave on a large GPU, since each writes partial sums."""
    count = 512 if outputs == 1 and blocks.C <= 1024 else 256
    return max(ceil_div(blocks.rows, count), 2)
