"""LayerNorm, followed by any number of token shifts."""

from dataclasses import replace
from typing import NamedTuple

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.carried_state import NO_CARRY, CarriedState
from gradgate.gpu.ops.contract import WIDEST_ACCESS, expect_aligned, expect_multiple
from gradgate.gpu.ops.reduce_partials import add_up
from gradgate.gpu.ops.strips import Strips
from gradgate.gpu.sources import Variant
from gradgate.gpu.tensor import FLOAT32, Tensor, ceil_div, expect_shape
from gradgate.oracle.spec.errors import GradgateError

MAX_WIDTH = 4096  # one block holds a row
GROUP = 4  # the forward takes up to this many rows at a time


class Normed(NamedTuple):
    y: Tensor
    stats: Tensor


@op
def norm_shift_forward(
    p: Program, x: Tensor, positions: Tensor, vectors: Tensor, seam: CarriedState = NO_CARRY
) -> Normed:
    """x (rows,C); vectors: weight, bias, then each shift's mix -> y (max(shifts, 1),rows,C)."""
    strips, kernels, outputs = _plan(p, x, positions, vectors, seam)
    strips = replace(strips, chosen_height=_forward_height(strips.rows, vectors.shape[0] > 2))
    result = Normed(p.empty(outputs, *x.shape), p.empty(strips.rows, 2, dtype=FLOAT32))
    p.launch(
        kernels,
        "norm_shift_forward",
        strips.count,
        strips.row_threads,
        x=x,
        positions=positions,
        vectors=vectors,
        before=seam.before,
        after=seam.after,
        T=positions.shape[-1],
        **result._asdict(),
        **strips.arguments,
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
    seam: CarriedState = NO_CARRY,
) -> Tensor:
    """-> dx, to which `dresidual` is added."""
    strips, kernels, outputs = _plan(p, x, positions, vectors, seam)
    strips = replace(strips, chosen_height=_backward_height(strips, outputs))
    expect_shape((outputs, *x.shape), dy)
    expect_shape(x.shape, dresidual)
    expect_shape((strips.rows, 2), stats)
    expect_aligned(dy, dresidual)
    dx, partial = p.empty(*x.shape), strips.partial_sums(p, vectors)
    p.launch(
        kernels,
        "norm_shift_backward",
        strips.count,
        strips.row_threads,
        dy=dy,
        dresidual=dresidual,
        x=x,
        positions=positions,
        vectors=vectors,
        stats=stats,
        before=seam.before,
        dafter=seam.dafter,
        dx=dx,
        dbefore=seam.dbefore,
        partial=partial,
        T=positions.shape[-1],
        **strips.arguments,
    )
    if dvectors:
        add_up(p, partial, dvectors, accumulate)
    return dx


def _plan(
    p: Program, x: Tensor, positions: Tensor, vectors: Tensor, seam: CarriedState
) -> tuple[Strips, Variant, int]:
    shifts, C = vectors.shape[0] - 2, vectors.shape[1]
    if C > MAX_WIDTH:
        raise GradgateError(f"The kernels take widths up to {MAX_WIDTH}, not {C}.")
    if shifts < 0:
        raise ValueError("The vectors must begin with the norm's weight and bias.")
    expect_shape((positions.size, C), x)
    expect_aligned(x, vectors)
    seam.expect_shape(positions.shape[0], C)
    if seam.is_open and (seam.learnt or not (shifts and seam.after and seam.dafter)):
        raise ValueError("A seam needs a shift, `after` and `dafter`, and cannot be learnt.")
    strips = Strips(positions.size, C, WIDEST_ACCESS // p.real.itemsize)
    expect_multiple(strips.channels, C)
    max_threads = next(limit for limit in (256, 512, 1024) if strips.row_threads <= limit)
    sizes = {"SHIFTS": shifts, "CHANNELS": strips.channels, "MAX_THREADS": max_threads}
    return strips, p.variant("norm_shift", SEAM=int(seam.is_open), **sizes), max(shifts, 1)


def _forward_height(rows: int, shifted: bool) -> int:
    """Whole groups, counting the row before the strip, which a shift needs."""
    return GROUP * min(max(rows // 1024, 1), 4) - shifted


def _backward_height(strips: Strips, outputs: int) -> int:
    """Each strip writes partial sums, so there are only about as many as a large card holds."""
    count = 512 if outputs == 1 and strips.C <= 1024 else 256
    return max(ceil_div(strips.rows, count), 2)
