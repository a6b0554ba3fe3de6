"""The half of LoRA's backward that reads dy, for the adapters of matrices that are used as one."""

from collections.abc import Sequence
from itertools import accumulate as running_sums

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.launches import Argument
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.tensor import FLOAT32, Tensor, ceil_div, expect_shape

THREADS, ROWS, TILE, RUN = 128, 64, 16, 8  # as in lora.cu
STRIP = {"fast": 512, "strict": 128}
RANKS = (8, 16)
BLOCKS_PER_PROCESSOR = 2


def suits(widths: Sequence[int], rank: int) -> bool:
    return rank in RANKS and len(widths) <= 3 and not any(width % RUN for width in widths)


@op
def lora_backward(
    p: Program,
    dy: Tensor,
    narrow: Tensor,
    b: Tensor,
    widths: list[int],
    scale: float,
    db: Tensor,
    accumulate: bool,
) -> Tensor:
    """-> dnarrow. `widths` says how many of dy's columns and of b's rows each adapter has."""
    m, (n, rank), adapters = dy.shape[0], b.shape, len(widths)
    for width in widths:
        expect_multiple(RUN, width)
    if not suits(widths, rank):
        raise ValueError(f"The kernel does not take {adapters} adapters of rank {rank}.")
    expect_shape((m, sum(widths)), dy)
    expect_shape((m, adapters * rank), narrow)
    expect_shape((sum(widths), rank), b, db)
    expect_aligned(dy, narrow, b, db)

    strip = STRIP[p.precision]
    strips = sum(ceil_div(width, strip) for width in widths)
    wanted = max(BLOCKS_PER_PROCESSOR * p.runtime.processors // strips, 1)
    height = ROWS * ceil_div(m, ROWS * wanted)
    parts = ceil_div(m, height)
    second, third, *_ = running_sums([*widths, 0])  # where those adapters' columns begin
    common: dict[str, Argument] = {
        "dnarrow_parts": p.empty(strips, m, TILE, dtype=FLOAT32),
        "db_parts": p.empty(parts, n, TILE, dtype=FLOAT32),
    }
    common |= {"m": m, "n": n, "second": second, "third": third, "adapters": adapters}
    kernels, dnarrow = p.variant("lora", RANK=rank), p.empty(*narrow.shape)
    own: dict[str, Argument] = {"dy": dy, "narrow": narrow, "b": b, "height": height}
    # lora.cu's `Shared`: both halves of dy, narrow twice, and b. Each row is padded by 8.
    shared_bytes = (ROWS * (strip + 16) + (2 * ROWS + strip) * (TILE + 8)) * p.real.itemsize
    p.launch(kernels, "lora_backward", (strips, parts), THREADS, shared_bytes, **own, **common)

    own = {"dnarrow": dnarrow, "db": db, "scale": scale, "parts": parts, "accumulate": accumulate}
    blocks = ceil_div(dnarrow.size + db.size, 4 * THREADS)
    p.launch(kernels, "lora_backward_sums", blocks, THREADS, **own, **common)
    return dnarrow
