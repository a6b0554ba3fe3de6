"""Rearranging the heads within rows: taking some, joining several tensors', and adding pairs."""

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.tensor import Tensor, ceil_div, expect_shape

THREADS, RUN = 128, 8


@op
def gather_heads(
    p: Program,
    picks: Tensor,
    size: int,
    a: Tensor,
    b: Tensor | None = None,
    c: Tensor | None = None,
) -> Tensor:
    """picks (heads,2) -> (rows, heads · size). The caller keeps the picks within a, b and c."""
    rows, heads, sources = a.shape[0], picks.shape[0], {"a": a, "b": b, "c": c}
    counts = {f"{name}_heads": x.shape[1] // size if x else 0 for name, x in sources.items()}
    expect_multiple(RUN, size)
    expect_shape((heads, 2), picks)
    expect_aligned(a, b, c)
    for source, count in zip(sources.values(), counts.values(), strict=True):
        expect_shape((rows, count * size), source)
    out, grid = p.empty(rows, heads * size), (rows, ceil_div(heads * size, RUN * THREADS))
    tensors, sizes = sources | {"picks": picks, "out": out}, counts | {"size": size, "heads": heads}
    p.launch(p.variant("gather_heads"), "gather_heads", grid, THREADS, **tensors, **sizes)
    return out
