"""A product that reads its matrix as 4 bits."""

from typing import NamedTuple

from gpu.ops.contract import expect_aligned, expect_multiple
from gpu.program import Program, op
from gpu.tensor import FLOAT32, Tensor, ceil_div, expect_shape
from oracle.spec.nf4 import BLOCK

THREADS = 128
TILE = 16
BLOCKS_PER_PROCESSOR = 2
MOST_ROWS = 256  # beyond that, decoding once for all rows is quicker


class Nf4Matrix(NamedTuple):
    """packed (rows,columns/2), scales (rows,columns/BLOCK), and the 16 values."""

    packed: Tensor
    scales: Tensor
    values: Tensor


def suits(rows: int, height: int, width: int) -> bool:
    """For a matrix (height, width)."""
    return rows <= MOST_ROWS and height % TILE == 0 and width % BLOCK == 0


@op
def nf4_matmul(
    p: Program, a: Tensor, b: Nf4Matrix, transpose_b: bool, add: Tensor | None = None
) -> Tensor:
    """-> a b + add."""
    (m, k), (height, blocks) = a.shape, b.scales.shape
    n = height if transpose_b else blocks * BLOCK
    expect_shape((n, k // 2) if transpose_b else (k, n // 2), b.packed)
    expect_shape((height, blocks * BLOCK // 2), b.packed)
    expect_shape((16,), b.values)
    expect_shape((m, n), add)
    expect_multiple(TILE, height)
    expect_aligned(a, b.packed, add)

    side = 128 if p.precision == "fast" else 64  # as in nf4_product.cu
    tiles, steps = ceil_div(m, side) * ceil_div(n, side), ceil_div(k, BLOCK)
    wanted = max(BLOCKS_PER_PROCESSOR * p.runtime.processors // tiles, 1)
    depth = BLOCK * ceil_div(steps, wanted)
    parts = ceil_div(k, depth)
    partial, out = p.empty(parts, m, n, dtype=FLOAT32), p.empty(m, n)
    kernels = p.variant("nf4_product", TRANSPOSED=int(transpose_b))
    shared_bytes = 4 * side * (BLOCK + 8) * p.real.itemsize + 64
    arguments = {"a": a, "partial": partial, "m": m, "n": n, "k": k, "depth": depth, **b._asdict()}
    p.launch(kernels, "nf4_product", (tiles, parts), THREADS, shared_bytes, **arguments)
    arguments = {"partial": partial, "add": add, "out": out, "parts": parts, "count": out.size}
    p.launch(kernels, "nf4_product_sum", ceil_div(out.size, 4 * THREADS), THREADS, **arguments)
    return out
