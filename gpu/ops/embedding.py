"""Token embedding."""

from gpu.ops.contract import expect_aligned, expect_multiple
from gpu.program import Program, op
from gpu.tensor import Tensor, expect_shape

THREADS = 128
RUN = 4  # channels to a thread


@op
def embedding_forward(p: Program, ids: Tensor, table: Tensor) -> Tensor:
    """ids (rows), table (V,C) -> (rows,C). `Batch` has checked that the ids are below V."""
    rows, C = ids.size, table.shape[1]
    expect_multiple(RUN, C)
    expect_aligned(table)
    y = p.empty(rows, C)
    kernels = p.variant("embedding")
    p.launch(kernels, "embedding_forward", rows, THREADS, ids=ids, table=table, y=y, C=C)
    return y


@op
def embedding_backward(
    p: Program, dy: Tensor, ids: Tensor, dtable: Tensor, accumulate: bool
) -> None:
    V, C = dtable.shape
    expect_shape((ids.size, C), dy)
    expect_multiple(RUN, C)
    expect_aligned(dtable)
    kernels = p.variant("embedding")
    if not accumulate:
        p.launch(kernels, "embedding_clear", V, THREADS, dtable=dtable, C=C)
    p.launch(kernels, "embedding_backward", ids.size, THREADS, dy=dy, ids=ids, dtable=dtable, C=C)
