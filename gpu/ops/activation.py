"""Elementwise functions, in place: "tanh", "sigmoid" and "squared_relu"."""

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.contract import expect_aligned
from gradgate.gpu.tensor import Tensor, ceil_div, expect_shape

THREADS = 128
PER_BLOCK = 8 * THREADS


@op
def activation_forward(p: Program, x: Tensor, kind: str) -> None:
    expect_aligned(x)
    kernels, blocks = p.variant("activation", **{kind.upper(): 1}), ceil_div(x.size, PER_BLOCK)
    p.launch(kernels, "activation_forward", blocks, THREADS, x=x, count=x.size)


@op
def activation_backward(p: Program, dy: Tensor, y: Tensor, kind: str) -> None:
    """Turns `dy` into dx."""
    expect_shape(y.shape, dy)
    expect_aligned(dy, y)
    kernels, blocks = p.variant("activation", **{kind.upper(): 1}), ceil_div(y.size, PER_BLOCK)
    p.launch(kernels, "activation_backward", blocks, THREADS, dy=dy, y=y, count=y.size)
