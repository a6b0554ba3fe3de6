"""A matmul for a decoding step's few tokens, fused with the adapter and the activation."""

import math
from typing import NamedTuple, cast, get_args

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.launches import Argument
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.ops.swiglu import activation_defines
from gradgate.gpu.tensor import Tensor, ceil_div, expect_shape
from gradgate.oracle.spec.layers import Activation

MOST_ROWS, RUN = 8, 8
THREADS, BLOCK_ROWS = 256, 8  # as in thin_matmul.cu
GATES = get_args(Activation)


class ThinAdapter(NamedTuple):
    """x Aᵀ of up to three linears side by side, and their Bs one above the other.

    The rows of the `second` and the `third` linear start there.
    """

    lora_x: Tensor | None = None
    lora_w: Tensor | None = None
    scale: float = 0.0
    second: int | None = None
    third: int | None = None


NO_ADAPTER = ThinAdapter()


def suits(k: int, rank: int = 0) -> bool:
    return k % RUN == 0 and rank % RUN == 0


@op
def thin_matmul(
    p: Program,
    a: Tensor,
    b: Tensor,
    adapter: ThinAdapter = NO_ADAPTER,
    add: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """activation(a bᵀ + the adapter's term) + add, on matrices or on equally long batches of them.

    The activation is "squared_relu", or that of a gate: then b is gate above up.
    """
    (*stack, m, k), height, gated = a.shape, b.shape[-2], activation in GATES
    lora_x, lora_w, _, *edges = adapter
    n, rank = height // (1 + gated), lora_w.shape[1] if lora_w else 0
    linears = 1 + sum(edge is not None for edge in edges)
    if m > MOST_ROWS or (stack and (gated or rank)):
        raise ValueError(f"Expected up to {MOST_ROWS} rows, and a batch only of plain matmuls.")
    expect_multiple(RUN, k)
    expect_shape((*stack, n * (1 + gated), k), b)
    expect_shape((*stack, m, n), add)
    expect_shape((m, linears * rank), lora_x)
    expect_shape((height, rank), lora_w)
    expect_multiple(RUN, rank)
    expect_aligned(a, b, lora_x, lora_w)
    defines = {"GATED": int(gated), "SQUARED": int(activation == "squared_relu")}
    defines |= activation_defines(cast(Activation, activation)) if gated else {}
    out, (second, third) = p.empty(*stack, m, n), (height if x is None else x for x in edges)
    own: dict[str, Argument] = {"a": a, "b": b, "add": add, "out": out, "m": m, "n": n, "k": k}
    own |= adapter._asdict() | {"rank": rank, "linears": linears, "second": second, "third": third}
    grid = ceil_div(height, BLOCK_ROWS), math.prod(stack)
    p.launch(p.variant("thin_matmul", **defines), "thin_matmul", grid, THREADS, **own)
    return out
