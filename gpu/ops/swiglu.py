"""SwiGLU and its variants, on the output of the fused gate/up matmul."""

from typing import get_args

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.ops.fp8 import Forms, Output, output_arguments
from gradgate.gpu.tensor import Tensor, ceil_div, expect_shape
from gradgate.oracle.spec.layers import Activation

THREADS = 128
RUN = 8  # channels per thread, if F is a multiple of it


def activation_defines(activation: Activation) -> dict[str, int]:
    """The macro that makes swiglu.cuh take this activation."""
    return {} if activation == "silu" else {"ACTIVATION": get_args(Activation).index(activation)}


@op
def swiglu_forward(
    p: Program, gate_up: Tensor, activation: Activation = "silu", forms: int = Forms.VALUES
) -> Tensor:
    """gate_up (rows,2F) -> (rows,F)."""
    y = p.empty(gate_up.shape[0], gate_up.shape[1] // 2)
    _launch(p, "swiglu_forward", gate_up, activation, {"y": Output.of(p, "out", y, forms)})
    return y


@op
def swiglu_backward(
    p: Program,
    dy: Tensor,
    gate_up: Tensor,
    y: Tensor | None = None,
    activation: Activation = "silu",
    forms: int = Forms.VALUES,
    y_forms: int = Forms.VALUES,
) -> None:
    """Turns `gate_up` into its gradient. `y` gets the forward's result again."""
    gradient = Output.of(p, "gate_up", gate_up, forms, step=dy.shape[1])
    outputs = {"dgate_up": gradient, "y": Output.of(p, "y", y, y_forms)}
    _launch(p, "swiglu_backward", gate_up, activation, outputs, dy=dy)


def _launch(
    p: Program,
    kernel: str,
    gate_up: Tensor,
    activation: Activation,
    outputs: dict[str, Output],
    **others: Tensor,
) -> None:
    rows, F = gate_up.shape[0], gate_up.shape[1] // 2
    expect_multiple(2, gate_up.shape[1])
    expect_shape((rows, F), outputs["y"].values, *others.values())
    expect_aligned(gate_up, outputs["y"].values, *others.values())
    width = 1 if F % RUN else RUN
    arguments, defines = output_arguments(outputs, "dgate_up")
    kernels = p.variant("swiglu", WIDTH=width, **defines, **activation_defines(activation))
    grid = rows, ceil_div(F, width * THREADS)
    p.launch(kernels, kernel, grid, THREADS, gate_up=gate_up, F=F, **arguments, **others)
