"""LayerNorm and token shifts for a decoder's rows, which go on from their sequences' last token."""

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.launches import Argument
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.ops.norm_shift import MAX_WIDTH
from gradgate.gpu.ops.row_blocks import RowBlocks
from gradgate.gpu.ops.slots import Places
from gradgate.gpu.tensor import WIDEST_ACCESS, Tensor, expect_shape


@op
def cached_shift(p: Program, x: Tensor, places: Places, vectors: Tensor, last: Tensor) -> Tensor:
    """x (rows,C); vectors: weight, bias, each shift's mix; last (slots,C) -> y (shifts,rows,C)."""
    (rows, C), shifts = x.shape, vectors.shape[0] - 2
    if C > MAX_WIDTH or shifts < 1:
        raise ValueError(f"Expected a width up to {MAX_WIDTH}, and at least one shift.")
    blocks, y = RowBlocks(rows, C, WIDEST_ACCESS // p.real.itemsize), p.empty(shifts, rows, C)
    places.expect_rows(x)
    expect_shape((C,), vectors[0], last[0])
    expect_multiple(blocks.channels, C)
    expect_aligned(x, vectors, last)
    own: dict[str, Argument] = {"x": x, "vectors": vectors, "last": last, "y": y}
    own |= places._asdict() | {"T": places.slots.shape[1], "C": C}
    kernels = p.variant("cached_shift", SHIFTS=shifts)
    p.launch(kernels, "cached_shift", rows, blocks.row_threads, **own)
    return y
