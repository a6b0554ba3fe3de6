"""Attention over a key/value cache (capacity,2GN). The caller keeps positions below capacity."""

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.launches import Argument
from gradgate.gpu.ops.attention import Heads, keys_in_window
from gradgate.gpu.ops.contract import expect_aligned
from gradgate.gpu.tensor import Tensor, expect_shape

THREADS = 256


@op
def cache_append(p: Program, qkv: Tensor, positions: Tensor, cache: Tensor, heads: Heads) -> None:
    _launch(p, "cache_append", 1, qkv, positions, cache, heads)


@op
def cached_attention(
    p: Program, qkv: Tensor, positions: Tensor, cache: Tensor, heads: Heads, window: int = 0
) -> Tensor:
    """positions (1,rows) -> y (rows,HN). The cache already holds these tokens."""
    H, _ = heads.counts(qkv)
    y = p.empty(positions.size, H * heads.N)
    window = keys_in_window(window, cache.shape[0])
    _launch(p, "cached_attention", H, qkv, positions, cache, heads, y=y, window=window)
    return y


def _launch(
    p: Program,
    kernel: str,
    blocks_per_row: int,
    qkv: Tensor,
    positions: Tensor,
    cache: Tensor,
    heads: Heads,
    **own: Argument,
) -> None:
    rows, (H, G) = qkv.shape[0], heads.counts(qkv)
    expect_shape((1, rows), positions)
    expect_shape((cache.shape[0], 2 * G * heads.N), cache)
    expect_aligned(qkv, cache)
    kernels = p.variant("cached_attention", HEAD_SIZE=heads.N)
    own |= {"qkv": qkv, "positions": positions, "cache": cache}
    p.launch(kernels, kernel, (rows, blocks_per_row), THREADS, H=H, G=G, **own)
