"""Reduces the partial sums that other kernels' blocks write."""

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.tensor import Tensor, ceil_div, expect_shape

BATCH, MAX_WARPS = 16, 32  # as in reduce_partials.cu


def sum_partials(p: Program, partial: Tensor, total: Tensor, accumulate: bool) -> None:
    """Launches the kernel within another op, to finish that op's per-channel gradients."""
    expect_shape(partial.shape[1:], total)
    p.launch(
        p.variant("reduce_partials"),
        "reduce_partials",
        ceil_div(total.size, 32),
        32 * min(ceil_div(partial.shape[0], BATCH), MAX_WARPS),
        partial=partial,
        total=total,
        rows=partial.shape[0],
        count=total.size,
        accumulate=accumulate,
    )


@op
def reduce_partials(p: Program, partial: Tensor, total: Tensor, accumulate: bool) -> None:
    """total (+)= the sum of `partial` over its first axis."""
    sum_partials(p, partial, total, accumulate)
