"""RMSNorm."""

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.launches import Argument
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.ops.fp8 import Forms, Output, output_arguments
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
    forms: int = Forms.VALUES,
) -> Tensor:
    """x (rows,C), weight (C) -> the norm times `offset` + weight (+ add)."""
    expect_shape(x.shape, add)
    blocks, y = _row_blocks(x, weight), p.empty(*x.shape)
    outputs = {"y": Output.of(p, "out", y, forms)}
    _launch(
        p, "rms_norm_forward", blocks, outputs, x=x, weight=weight, add=add, eps=eps, offset=offset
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
    forms: int = Forms.VALUES,
    y_forms: int = Forms.VALUES,
) -> Tensor:
    """Returns dx + dresidual. A frozen weight has no `dweight`. `y` gets the output, recomputed."""
    expect_shape(x.shape, dy, dresidual, y)
    expect_shape(weight.shape, dweight)
    blocks, dx = _row_blocks(x, weight), p.empty(*x.shape)
    partial = blocks.partial_sums(p, dweight) if dweight else None
    inputs = {"dy": dy, "dresidual": dresidual, "x": x, "weight": weight}
    outputs = {"dx": Output.of(p, "out", dx, forms), "y": Output.of(p, "y", y, y_forms)}
    _launch(
        p, "rms_norm_backward", blocks, outputs, partial=partial, eps=eps, offset=offset, **inputs
    )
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
    p: Program, name: str, blocks: RowBlocks, outputs: dict[str, Output], **arguments: Argument
) -> None:
    written, defines = output_arguments(outputs, "dx")
    arguments |= written
    expect_aligned(*(x for x in arguments.values() if isinstance(x, Tensor)))
    kernels = p.variant("rms_norm", CHANNELS=CHANNELS, **defines)
    p.launch(kernels, name, blocks.count, blocks.row_threads, **arguments, **blocks.arguments)
