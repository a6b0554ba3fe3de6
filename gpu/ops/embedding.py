"""Token embedding."""

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.launches import Argument
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.tensor import FLOAT32, INT32, Tensor, ceil_div, expect_shape

THREADS = 128
RUN = 4  # channels per thread
SUMMERS = 64  # threads per block of the backward: few, so that many tokens' loads overlap
SORTERS, PIECE = 512, 32  # as in embedding.cu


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
    """Sums each token's rows of dy into `dtable`, in an order that depends only on `ids`."""
    rows, (V, C) = ids.size, dtable.shape
    expect_shape((rows, C), dy)
    expect_multiple(RUN, C)
    expect_aligned(dy, dtable)
    kernels, threads = p.variant("embedding"), min(32 * ceil_div(C, 32 * RUN), SUMMERS)

    order, spans = p.empty(rows, dtype=INT32), p.empty(V, 2, dtype=INT32)
    # Enough blocks for the vocabulary, and for many rows enough to fill the GPU.
    bits = (max(ceil_div(V, SORTERS), min(ceil_div(rows, 256), 128)) - 1).bit_length()
    sizes = {"rows": rows, "V": V, "bits": bits}
    p.launch(
        kernels, "embedding_sort", 2**bits, SORTERS, ids=ids, order=order, spans=spans, **sizes
    )

    pieces = p.empty(rows // PIECE, C, dtype=FLOAT32) if rows >= PIECE else None
    common: dict[str, Argument] = {"dy": dy, "order": order, "pieces": pieces, "C": C}
    if pieces:
        p.launch(kernels, "embedding_pieces", rows // PIECE, threads, ids=ids, **common)
    common |= {"spans": spans, "dtable": dtable, "accumulate": accumulate}
    p.launch(kernels, "embedding_backward", V, threads, **common)
