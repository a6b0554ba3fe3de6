"""Multiplication by a constant, added to the residual stream if there is one."""

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.tensor import Tensor, ceil_div, expect_shape

THREADS = 128


@op
def scale(
    p: Program, x: Tensor, factor: float, add: Tensor | None = None, gain: Tensor | None = None
) -> Tensor:
    """-> factor · x (+ add). A `gain` (1) is a further factor."""
    expect_shape((1,), gain)
    expect_shape(x.shape, add)
    expect_multiple(8, x.size)
    expect_aligned(x, add)
    out, blocks = p.empty(*x.shape), ceil_div(x.size, 8 * THREADS)
    arguments = {"x": x, "add": add, "gain": gain, "out": out}
    p.launch(p.variant("scale"), "scale", blocks, THREADS, **arguments, factor=factor, count=x.size)
    return out
