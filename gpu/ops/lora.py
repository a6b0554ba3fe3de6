"""LoRA's backward through B, for the adapters of up to three fused matrices such as q, k and v."""

from collections.abc import Sequence
from itertools import accumulate as running_sums

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.launches import Argument
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.tensor import FLOAT32, Tensor, ceil_div, expect_shape

THREADS, ROWS, TILE, RUN = 128, 64, 16, 8  # as in lora.cu
COLUMNS = {"fast": 512, "strict": 128}
RANKS = (8, 16)
BLOCKS_PER_PROCESSOR = 2


def suits(widths: Sequence[int], rank: int) -> bool:
    return rank in RANKS and len(widths) <= 3 and not any(width % RUN for width in widths)


@op
def lora_backward(
    p: Program,
    dy: Tensor,
    lora_x: Tensor,
    b: Tensor,
    widths: list[int],
    scale: float,
    db: Tensor,
    accumulate: bool,
) -> Tensor:
    """Writes db and returns dlora_x, where lora_x = x Aᵀ. `widths` are each adapter's outputs."""
    m, (n, rank), adapters = dy.shape[0], b.shape, len(widths)
    for width in widths:
        expect_multiple(RUN, width)
    if not suits(widths, rank):
        raise ValueError(f"The kernel does not take {adapters} adapters of rank {rank}.")
    expect_shape((m, sum(widths)), dy)
    expect_shape((m, adapters * rank), lora_x)
    expect_shape((sum(widths), rank), b, db)
    expect_aligned(dy, lora_x, b, db)

    columns = COLUMNS[p.precision]
    across = sum(ceil_div(width, columns) for width in widths)
    wanted = max(BLOCKS_PER_PROCESSOR * p.runtime.processors // across, 1)
    height = ROWS * ceil_div(m, ROWS * wanted)
    parts = ceil_div(m, height)
    second, third, *_ = running_sums([*widths, 0])  # where those adapters' columns begin
    common: dict[str, Argument] = {
        "dlora_x_parts": p.empty(across, m, TILE, dtype=FLOAT32),
        "db_parts": p.empty(parts, n, TILE, dtype=FLOAT32),
    }
    common |= {"m": m, "n": n, "second": second, "third": third, "adapters": adapters}
    kernels, dlora_x = p.variant("lora", RANK=rank), p.empty(*lora_x.shape)
    own: dict[str, Argument] = {"dy": dy, "lora_x": lora_x, "b": b, "height": height}
    # lora.cu's `Shared`: both halves of dy, lora_x twice, and b. Each row is padded by 8.
    shared_bytes = (ROWS * (columns + 16) + (2 * ROWS + columns) * (TILE + 8)) * p.real.itemsize
    p.launch(kernels, "lora_backward", (across, parts), THREADS, shared_bytes, **own, **common)

    own = {"dlora_x": dlora_x, "db": db, "scale": scale, "parts": parts, "accumulate": accumulate}
    blocks = ceil_div(dlora_x.size + db.size, 4 * THREADS)
    p.launch(kernels, "lora_backward_sums", blocks, THREADS, **own, **common)
    return dlora_x
