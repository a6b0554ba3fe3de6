"""RMSNorm."""

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.ops.reduce_partials import add_up
from gradgate.gpu.ops.strips import Strips
from gradgate.gpu.tensor import Tensor, expect_shape

CHANNELS = 8
MAX_WIDTH = 1024 * CHANNELS  # one block holds a row


@op
def rms_norm_forward(p: Program, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x (rows,C), weight (C) -> (rows,C)."""
    y = p.empty(*x.shape)
    _launch(p, "rms_norm_forward", _strips(x, weight), eps, x=x, weight=weight, y=y)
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
) -> Tensor:
    """-> dx + dresidual. A frozen weight has no `dweight`. `y` gets the forward's result again."""
    expect_shape(x.shape, dy, dresidual, y)
    expect_shape(weight.shape, dweight)
    strips, dx = _strips(x, weight), p.empty(*x.shape)
    partial = strips.partial_sums(p, dweight) if dweight else None
    inputs = {"dy": dy, "dresidual": dresidual, "x": x, "weight": weight}
    _launch(p, "rms_norm_backward", strips, eps, dx=dx, y=y, partial=partial, **inputs)
    if partial and dweight:
        add_up(p, partial, dweight, accumulate)
    return dx


def _strips(x: Tensor, weight: Tensor) -> Strips:
    rows, C = x.shape
    if C > MAX_WIDTH:
        raise ValueError(f"A block cannot hold a row of {C}.")
    expect_multiple(CHANNELS, C)
    expect_shape((C,), weight)
    return Strips(rows, C, CHANNELS)


def _launch(p: Program, kernel: str, strips: Strips, eps: float, **tensors: Tensor | None) -> None:
    expect_aligned(*tensors.values())
    kernels, arguments = p.variant("rms_norm", CHANNELS=CHANNELS), tensors | strips.arguments
    p.launch(kernels, kernel, strips.count, strips.row_threads, eps=eps, **arguments)
