"""MoBA's selection for decoding. Each block's mean key is kept with the page in which it ends."""

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.launches import Argument
from gradgate.gpu.ops.attention import Heads
from gradgate.gpu.ops.cached_attention import PAGE, Paged
from gradgate.gpu.ops.contract import expect_aligned
from gradgate.gpu.ops.slots import Places
from gradgate.gpu.tensor import INT32, Tensor, ceil_div, expect_shape


def means_per_page(chunk: int) -> int:
    return ceil_div(PAGE, chunk)


@op
def cached_moba_means(p: Program, places: Places, paged: Paged, means: Tensor, chunk: int) -> None:
    """Writes the mean of each block that one of these tokens ends. The cache already holds them."""
    _launch(p, "cached_moba_means", places, paged.table, means, chunk, cache=paged.cache)
    pages, _, H, N = means.shape
    expect_shape((pages, 2 * H, PAGE, N), paged.cache)
    expect_aligned(paged.cache)


@op
def cached_moba_select(
    p: Program, qkv: Tensor, places: Places, table: Tensor, means: Tensor, chunk: int, top_k: int
) -> Tensor:
    """qkv (rows,3HN) -> selected (rows,H,top_k)."""
    (*_, H, N), rows = means.shape, places.slots.size
    Heads(N).counts(qkv)
    expect_shape((rows, 3 * H * N), qkv)
    expect_aligned(qkv)
    selected = p.empty(rows, H, top_k, dtype=INT32)
    own: dict[str, Argument] = {"qkv": qkv, "selected": selected, "top_k": top_k}
    _launch(p, "cached_moba_select", places, table, means, chunk, **own)
    return selected


def _launch(
    p: Program,
    kernel: str,
    places: Places,
    table: Tensor,
    means: Tensor,
    chunk: int,
    **own: Argument,
) -> None:
    pages, _, H, N = means.shape
    places.expect_rows()
    expect_shape((pages, means_per_page(chunk), H, N), means)
    expect_aligned(means)
    own |= places._asdict() | {"table": table, "means": means, "width": table.shape[1]}
    kernels = p.variant("cached_moba", HEAD_SIZE=N)
    p.launch(kernels, kernel, (places.slots.size, H), 32, H=H, chunk=chunk, **own)
