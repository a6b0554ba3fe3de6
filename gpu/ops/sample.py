"""Finding a tensor's extremes and gathering some of its entries, for `gpu.sampler`."""

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.tensor import Tensor, ceil_div, expect_shape

THREADS, WARPS = 256, 8


@op
def extremes(p: Program, x: Tensor, best: Tensor) -> None:
    """Writes best (warps,2,2): the flat index and the score of each warp's largest and smallest.

    The smallest one's score is minus its value. NaN scores infinity, as both.
    """
    blocks = best.shape[0] // WARPS
    expect_shape((blocks * WARPS, 2, 2), best)
    p.launch(p.variant("sample"), "extremes", blocks, THREADS, x=x, best=best, count=x.size)


@op
def gather(p: Program, x: Tensor, rows: Tensor, columns: Tensor, out: Tensor) -> None:
    """Writes out = x[rows][:, columns]. Both are bytes: (rows, columns, an element's size)."""
    (_, stride, size), height, width = x.shape, rows.size, columns.size
    expect_shape((height, width, size), out)
    tensors = {"x": x, "rows": rows, "columns": columns, "out": out}
    sizes = {"stride": stride, "height": height, "width": width, "size": size}
    blocks = ceil_div(height * width, THREADS)
    p.launch(p.variant("sample"), "gather", blocks, THREADS, **tensors, **sizes)
