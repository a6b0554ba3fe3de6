"""Launches small_matmul.cu for the op `matmul`."""

import math

from gradgate.gpu.graph.program import Program
from gradgate.gpu.tensor import FLOAT32, WIDEST_ACCESS, Tensor, ceil_div

THREADS, WIDTH, DEPTH, RUN = 256, 64, 64, 4
FEWEST_PRODUCTS = 1 << 24  # below that, launching a kernel takes longer than its work
# k times the half tiles that a processor takes. From there on, cuBLASLt's kernels repay the split.
LONGEST_WORK = 4096


def suits(p: Program, a: Tensor, b: Tensor, add: Tensor | None, out: Tensor, k: int) -> bool:
    tensors = [x for x in (a, b, add, out) if x]
    return (
        all(x.dtype == FLOAT32 and x.offset % WIDEST_ACCESS == 0 for x in tensors)
        and math.gcd(*out.shape[-2:], k, RUN) == RUN
        and out.size * k >= FEWEST_PRODUCTS
        and k * ceil_div(_tiles(out, WIDTH // 2), p.runtime.processors) < LONGEST_WORK
    )


def launch(
    p: Program,
    a: Tensor,
    b: Tensor,
    transpose_a: bool,
    transpose_b: bool,
    add: Tensor | None,
    out: Tensor,
) -> None:
    """Tiles are halved while they are too few. A processor then has one, so it gets more stages."""
    height, stages = (WIDTH, 2) if _tiles(out, WIDTH) > p.runtime.processors else (WIDTH // 2, 3)
    ways = {"TRANSPOSE_A": int(transpose_a), "TRANSPOSE_B": int(transpose_b)}
    variant = p.variant("small_matmul", HEIGHT=height, STAGES=stages, **ways)
    stage = _floats(height, transpose_a) + _floats(WIDTH, not transpose_b)
    sizes = _tiles(out, height), THREADS, stages * stage * FLOAT32.itemsize
    (m, n), k = out.shape[-2:], a.shape[-2 if transpose_a else -1]
    p.launch(variant, "small_matmul", *sizes, a=a, b=b, add=add, out=out, m=m, n=n, k=k)


def _tiles(out: Tensor, height: int) -> int:
    *stack, m, n = out.shape
    return math.prod(stack) * ceil_div(m, height) * ceil_div(n, WIDTH)


def _floats(count: int, inner_first: bool) -> int:
    """The size of a stage's `Factor`."""
    return DEPTH * (count + 4) if inner_first else count * (DEPTH + 8)
