"""A linear layer's matmuls on Hopper, fused with its LoRA adapter and with SwiGLU."""

from typing import NamedTuple

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.ops.swiglu import activation_defines
from gradgate.gpu.tensor import Tensor, ceil_div, expect_shape
from gradgate.oracle.spec.layers import Activation

# As in hopper_matmul.cu.
SUM, SWIGLU, SWIGLU_BACKWARD = range(3)
ROWS, COLUMNS, CLUSTER, THREADS, RUN = 128, 256, 2, 384, 8
SHARED_BYTES = 209 << 10

LEAST_BUSY = 0.8  # an estimate of where cuBLASLt's smaller tiles begin to win


class LoraTerm(NamedTuple):
    """The term lora_x lora_w that an adapter adds: (x Aᵀ) Bᵀ forward, and (dy B) A backward."""

    lora_x: Tensor | None = None
    lora_w: Tensor | None = None


NO_ADAPTER = LoraTerm()


def suits(p: Program, m: int, n: int, k: int, rank: int) -> bool:
    """Says whether the ops below take these sizes here, and their tiles keep the GPU busy."""
    if not p.hopper or n % RUN or k % RUN or rank % RUN:
        return False
    tiles, clusters = _tiles(m, n), p.runtime.processors // CLUSTER
    return tiles >= LEAST_BUSY * clusters * ceil_div(tiles, clusters)


@op
def adapted_matmul(
    p: Program, a: Tensor, b: Tensor, transpose_b: bool, lora: LoraTerm, add: Tensor | None = None
) -> Tensor:
    """Returns a b + lora_x lora_w + add. `lora_w` is transposed if b is."""
    out = p.empty(a.shape[0], b.shape[0 if transpose_b else 1])
    expect_shape(out.shape, add)
    _launch(p, SUM, a, b, transpose_b, lora, add, None, out)
    return out


class SwigluResult(NamedTuple):
    gate_up: Tensor
    y: Tensor


@op
def matmul_swiglu_forward(
    p: Program, a: Tensor, b: Tensor, lora: LoraTerm, activation: Activation = "silu"
) -> SwigluResult:
    """Returns gate_up (rows,2F) = a bᵀ + lora_x lora_wᵀ, and its SwiGLU (rows,F)."""
    gate_up, y = p.empty(a.shape[0], b.shape[0]), p.empty(a.shape[0], b.shape[0] // 2)
    _launch(p, SWIGLU, a, b, True, lora, None, gate_up, y, activation)
    return SwigluResult(gate_up, y)


@op
def matmul_swiglu_backward(
    p: Program,
    a: Tensor,
    b: Tensor,
    lora: LoraTerm,
    gate_up: Tensor,
    activation: Activation = "silu",
) -> Tensor:
    """Turns `gate_up` into its gradient, given dy = a b + lora_x lora_w. Returns y, recomputed."""
    y = p.empty(a.shape[0], b.shape[1])
    _launch(p, SWIGLU_BACKWARD, a, b, False, lora, None, gate_up, y, activation)
    return y


def _tiles(m: int, columns: int) -> int:
    return ceil_div(m, CLUSTER * ROWS) * ceil_div(columns, COLUMNS)


def _launch(
    p: Program,
    epilogue: int,
    a: Tensor,
    b: Tensor,
    transposed: bool,
    lora: LoraTerm,
    add: Tensor | None,
    gate_up: Tensor | None,
    out: Tensor,
    activation: Activation = "silu",
) -> None:
    (m, k), n, (lora_x, lora_w) = a.shape, out.shape[1], lora
    columns, rank = 2 * n if epilogue == SWIGLU else n, lora_x.shape[1] if lora_x else 0
    if bool(lora_x) != bool(lora_w):
        raise ValueError("Give both of an adapter's operands, or neither.")
    for inner, left, right in ((k, a, b), (rank, lora_x, lora_w)):
        expect_shape((m, inner), left)
        expect_shape((columns, inner) if transposed else (inner, columns), right)
        expect_multiple(RUN, inner)
    expect_multiple(RUN, n)
    expect_shape((m, 2 * n), gate_up)
    tensors = {"a": a, "b": b, "add": add, "gate_up": gate_up, "out": out, **lora._asdict()}
    expect_aligned(*tensors.values())
    kernels = p.variant(
        "hopper_matmul",
        EPILOGUE=epilogue,
        TRANSPOSED=int(transposed),
        **activation_defines(activation),
    )
    blocks = CLUSTER * min(_tiles(m, columns), p.runtime.processors // CLUSTER)
    sizes = {"m": m, "n": n, "k": k, "rank": rank}
    p.launch(kernels, "hopper_matmul", blocks, THREADS, SHARED_BYTES, **tensors, **sizes)
