"""The gated delta rule's β and log-decay, from the fused projection of b and a."""

from typing import NamedTuple

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.reduce_partials import sum_partials
from gradgate.gpu.ops.row_blocks import RowBlocks
from gradgate.gpu.tensor import FLOAT32, Tensor, expect_shape


class Gates(NamedTuple):
    """β and the log-decay of each token and head (rows,H), in float32."""

    beta: Tensor
    g: Tensor


@op
def delta_gates_forward(p: Program, ba: Tensor, vectors: Tensor) -> Gates:
    """ba (rows,2H), and vectors (2,H): A_log and dt_bias."""
    blocks = _row_blocks(ba, vectors)
    gates = Gates(*(p.empty(blocks.rows, blocks.C, dtype=FLOAT32) for _ in Gates._fields))
    tensors = {"ba": ba, "vectors": vectors, **gates._asdict()}
    blocks.launch(p, p.variant("delta_gates"), "delta_gates_forward", **tensors)
    return gates


@op
def delta_gates_backward(
    p: Program,
    dbeta: Tensor,
    dg: Tensor,
    ba: Tensor,
    vectors: Tensor,
    dvectors: Tensor | None,
    accumulate: bool,
) -> Tensor:
    """Returns dba. Frozen vectors have no `dvectors`."""
    blocks, dba = _row_blocks(ba, vectors), p.empty(*ba.shape)
    expect_shape((blocks.rows, blocks.C), dbeta, dg)
    expect_shape(vectors.shape, dvectors)
    partial = dvectors and blocks.partial_sums(p, dvectors)
    inputs = {"dbeta": dbeta, "dg": dg, "ba": ba, "vectors": vectors}
    kernels = p.variant("delta_gates")
    blocks.launch(p, kernels, "delta_gates_backward", dba=dba, partial=partial, **inputs)
    if partial and dvectors:
        sum_partials(p, partial, dvectors, accumulate)
    return dba


def _row_blocks(ba: Tensor, vectors: Tensor) -> RowBlocks:
    rows, H = ba.shape[0], vectors.shape[1]
    expect_shape((rows, 2 * H), ba)
    expect_shape((2, H), vectors)
    return RowBlocks(rows, H, channels=1)
