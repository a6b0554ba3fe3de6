"""RMSNorm."""

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.ops.reduce_partials import sum_partials
from gradgate.gpu.ops.row_blocks import RowBlocks
from gradgate.gpu.tensor import Tensor, expect_shape

CHANNELS = 8
MAX_WIDTH = 1024 * CHANNELS  # one block holds a row


@op
def rms_norm_forward(
    p: Program,
    x: Tensor,
    weight: Tensor,
    eps: float,
    offset: float = 0.0,
    add: Tensor | None = None,
) -> Tensor:
    """x (rows,C), weight (C) -> the norm times `offset` + weight (+ add)."""
    expect_shape(x.shape, add)
    y = p.empty(*x.shape)
    _launch(
        p, "rms_norm_forward", _row_blocks(x, weight), eps, offset, x=x, weight=weight, add=add, y=y
    )
    return y


@op
def rms_norm_backward(
    p: Program,
    dy: Tensor,
    dresidual: Tensor | None,
    x: Tensor,
    weight: Tensor,
    eps: float,
    dweight: Tensor | None,
    accumulate: bool,
    y: Tensor | None = None,
    offset: float = 0.0,
) -> Tensor:
    """Returns dx + dresidual. A frozen weight has no `dweight`. `y` gets the output, recomputed."""
    expect_shape(x.shape, dy, dresidual, y)
    expect_shape(weight.shape, dweight)
    blocks, dx = _row_blocks(x, weight), p.empty(*x.shape)
    partial = blocks.partial_sums(p, dweight) if dweight else None
    inputs = {"dy": dy, "dresidual": dresidual, "x": x, "weight": weight}
    _launch(p, "rms_norm_backward", blocks, eps, offset, dx=dx, y=y, partial=partial, **inputs)
    if partial and dweight:
        sum_partials(p, partial, dweight, accumulate)
    return dx


def _row_blocks(x: Tensor, weight: Tensor) -> RowBlocks:
    rows, C = x.shape
    if C > MAX_WIDTH:
        raise ValueError(f"A block cannot hold a row of {C}.")
    expect_multiple(CHANNELS, C)
    expect_shape((C,), weight)
    return RowBlocks(rows, C, CHANNELS)


def _launch(
    p: Program, name: str, blocks: RowBlocks, eps: float, offset: float, **tensors: Tensor | None
) -> None:
    expect_aligned(*tensors.values())
    kernels, arguments = p.variant("rms_norm", CHANNELS=CHANNELS), tensors | blocks.arguments
    p.launch(kernels, name, blocks.count, blocks.row_threads, eps=eps, offset=offset, **arguments)
