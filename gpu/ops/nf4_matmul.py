"""A matmul with an NF4 matrix, which is dequantised in registers."""

from typing import NamedTuple

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.launches import Argument
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.ops.nf4 import RUN
from gradgate.gpu.tensor import FLOAT32, Tensor, ceil_div, expect_shape
from gradgate.oracle.spec.nf4 import BLOCK

SUMMING_THREADS = 128
FEWEST_STEPS = 4  # per block, since each writes a tile of partial sums
MOST_ROWS = 256  # an estimate of where decoding once for all rows becomes quicker


class Kernel(NamedTuple):
    """A kernel's tile sizes and resources, as in the `.cu` file of its name."""

    name: str
    rows: int
    columns: int
    threads: int
    shared_bytes: int
    per_processor: int


PORTABLE = {
    "fast": Kernel("nf4_matmul", 128, 128, 128, 46 << 10, per_processor=2),
    "strict": Kernel("nf4_matmul", 64, 128, 128, 46 << 10, per_processor=2),
}
HOPPER = Kernel("hopper_nf4_matmul", 128, 256, 384, 101 << 10, per_processor=1)


class Nf4Matrix(NamedTuple):
    """An NF4 matrix: packed (rows,columns/2), scales (rows,columns/BLOCK), and the 16 values."""

    packed: Tensor
    scales: Tensor
    values: Tensor


def suits(rows: int, height: int, width: int) -> bool:
    """Says whether to use this kernel for `rows` tokens and a matrix (height, width)."""
    return rows <= MOST_ROWS and height % RUN == 0 and width % BLOCK == 0


@op
def nf4_matmul(
    p: Program, a: Tensor, b: Nf4Matrix, transpose_b: bool, add: Tensor | None = None
) -> Tensor:
    """Returns a b + add."""
    (m, k), (height, row_scales) = a.shape, b.scales.shape
    n = height if transpose_b else row_scales * BLOCK
    expect_shape((n, k // 2) if transpose_b else (k, n // 2), b.packed)
    expect_shape((height, row_scales * BLOCK // 2), b.packed)
    expect_shape((16,), b.values)
    expect_shape((m, n), add)
    expect_multiple(RUN, height)
    expect_aligned(a, b.packed, add)

    kernel = HOPPER if p.hopper else PORTABLE[p.precision]
    tiles = ceil_div(m, kernel.rows) * ceil_div(n, kernel.columns)
    steps = tiles * ceil_div(k, BLOCK)
    share = max(ceil_div(steps, kernel.per_processor * p.runtime.processors), FEWEST_STEPS)
    blocks = ceil_div(steps, share)
    partial = p.empty(blocks + tiles - 1, kernel.rows, kernel.columns, dtype=FLOAT32)
    common: dict[str, Argument] = {"partial": partial, "n": n, "k": k, "share": share}
    own = p.variant(kernel.name, TRANSPOSED=int(transpose_b))
    operands = {"a": a, "m": m, **b._asdict()}
    p.launch(own, kernel.name, blocks, kernel.threads, kernel.shared_bytes, **operands, **common)

    out, grid = p.empty(m, n), (m, ceil_div(n, 4 * SUMMING_THREADS))
    common |= {"add": add, "out": out, "columns": kernel.columns}
    portable = p.variant("nf4_matmul", TRANSPOSED=int(transpose_b))
    p.launch(portable, "nf4_matmul_sum", grid, SUMMING_THREADS, **common)
    return out
