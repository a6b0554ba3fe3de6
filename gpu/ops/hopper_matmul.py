"""A layer's products on Hopper, with the adapter's share and SwiGLU folded in."""

from typing import NamedTuple

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.tensor import Tensor, ceil_div, expect_shape

# As in hopper_matmul.cu.
SUM, SWIGLU, SWIGLU_BACKWARD = range(3)
ROWS, COLUMNS, CLUSTER, THREADS, RUN = 128, 256, 2, 384, 8
SHARED_BYTES = 209 << 10

LEAST_BUSY = 0.8  # an estimate of where cuBLASLt's smaller tiles begin to win


class Factors(NamedTuple):
    """What an adapter adds to a product a b: `narrow` is to `a` what `wide` is to `b`."""

    narrow: Tensor | None = None
    wide: Tensor | None = None


NO_ADAPTER = Factors()


def suits(p: Program, m: int, n: int, k: int, rank: int) -> bool:
    """Whether the ops below take these sizes here, and their tiles keep the card busy."""
    if not p.hopper or n % RUN or k % RUN or rank % RUN:
        return False
    tiles, clusters = _tiles(m, n), p.runtime.processors // CLUSTER
    return tiles >= LEAST_BUSY * clusters * ceil_div(tiles, clusters)


@op
def adapted_matmul(
    p: Program, a: Tensor, b: Tensor, transpose_b: bool, adapter: Factors, add: Tensor | None = None
) -> Tensor:
    """-> a b + narrow wide + add. `wide` is transposed if b is."""
    out = p.empty(a.shape[0], b.shape[0 if transpose_b else 1])
    expect_shape(out.shape, add)
    _launch(p, SUM, a, b, transpose_b, adapter, add, None, out)
    return out


class Widened(NamedTuple):
    gate_up: Tensor
    y: Tensor


@op
def matmul_swiglu_forward(p: Program, a: Tensor, b: Tensor, adapter: Factors) -> Widened:
    """-> gate_up (rows,2F) = a bᵀ + narrow wideᵀ, and its SwiGLU (rows,F)."""
    gate_up, y = p.empty(a.shape[0], b.shape[0]), p.empty(a.shape[0], b.shape[0] // 2)
    _launch(p, SWIGLU, a, b, True, adapter, None, gate_up, y)
    return Widened(gate_up, y)


@op
def matmul_swiglu_backward(
    p: Program, a: Tensor, b: Tensor, adapter: Factors, gate_up: Tensor
) -> Tensor:
    """Turns `gate_up` into its gradient, given dy = a b + narrow wide -> the forward's y again."""
    y = p.empty(a.shape[0], b.shape[1])
    _launch(p, SWIGLU_BACKWARD, a, b, False, adapter, None, gate_up, y)
    return y


def _tiles(m: int, columns: int) -> int:
    return ceil_div(m, CLUSTER * ROWS) * ceil_div(columns, COLUMNS)


def _launch(
    p: Program,
    ending: int,
    a: Tensor,
    b: Tensor,
    transposed: bool,
    adapter: Factors,
    add: Tensor | None,
    gate_up: Tensor | None,
    out: Tensor,
) -> None:
    (m, k), n, (narrow, wide) = a.shape, out.shape[1], adapter
    columns, rank = 2 * n if ending == SWIGLU else n, narrow.shape[1] if narrow else 0
    if bool(narrow) != bool(wide):
        raise ValueError("Give both of an adapter's factors, or neither.")
    for inner, left, right in ((k, a, b), (rank, narrow, wide)):
        expect_shape((m, inner), left)
        expect_shape((columns, inner) if transposed else (inner, columns), right)
        expect_multiple(RUN, inner)
    expect_multiple(RUN, n)
    expect_shape((m, 2 * n), gate_up)
    tensors = {"a": a, "b": b, "add": add, "gate_up": gate_up, "out": out, **adapter._asdict()}
    expect_aligned(*tensors.values())
    kernels = p.variant("hopper_matmul", ENDING=ending, TRANSPOSED=int(transposed))
    blocks = CLUSTER * min(_tiles(m, columns), p.runtime.processors // CLUSTER)
    sizes = {"m": m, "n": n, "k": k, "rank": rank}
    p.launch(kernels, "hopper_matmul", blocks, THREADS, SHARED_BYTES, **tensors, **sizes)
