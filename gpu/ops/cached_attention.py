"""Attention over a paged key/value cache. The caller gives each token that is read a page."""

from typing import NamedTuple

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.launches import Argument
from gradgate.gpu.ops.attention import Heads, keys_in_window
from gradgate.gpu.ops.contract import expect_aligned
from gradgate.gpu.ops.slots import Places
from gradgate.gpu.tensor import FLOAT32, Tensor, ceil_div, expect_shape

PAGE, NO_PAGE = 64, -1
THREADS, HEADS, SLICE, RUN = 128, 8, 128, 8  # as in cached_attention.cu
# A query's keys are split until each processor has so many warps, which is several waves of them.
WARPS_PER_PROCESSOR, MOST_SPLITS = 24, 64
MERGED = 8  # splits, by one thread


class Paged(NamedTuple):
    """A layer's cache (pages,2G,PAGE,N), and the table (slots,width) of each sequence's pages."""

    cache: Tensor
    table: Tensor

    def arguments(self, qkv: Tensor, places: Places, heads: Heads) -> dict[str, Argument]:
        """Checks the tensors -> what the kernels on a cache have in common."""
        H, G = heads.counts(qkv)
        places.expect_rows(qkv)
        expect_shape((2 * G, PAGE, heads.N), self.cache[0])
        expect_aligned(qkv, self.cache)
        return places._asdict() | {"table": self.table, "width": self.table.shape[1], "H": H}


@op
def cache_append(p: Program, qkv: Tensor, places: Places, paged: Paged, heads: Heads) -> None:
    """Writes each token's keys and values into its page, if it has one."""
    (_, G), common = heads.counts(qkv), paged.arguments(qkv, places, heads)
    kernels = p.variant("cached_attention", HEAD_SIZE=heads.N)
    grid = qkv.shape[0], ceil_div(2 * G * heads.N, RUN * THREADS)
    p.launch(kernels, "cache_append", grid, THREADS, qkv=qkv, cache=paged.cache, G=G, **common)


@op
def cached_attention(
    p: Program,
    qkv: Tensor,
    places: Places,
    paged: Paged,
    heads: Heads,
    window: int = 0,
    selected: Tensor | None = None,
    chunk: int = 0,
) -> Tensor:
    """-> y (rows,HN). The cache already holds these tokens. `selected` is (rows,H,top_k)."""
    (H, G), (N, group), rows = heads.counts(qkv), heads, qkv.shape[0]
    common, longest = paged.arguments(qkv, places, heads), paged.table.shape[1] * PAGE
    top_k = selected.shape[-1] if selected else 0
    expect_shape((rows, H, top_k), selected)
    if selected and (group > 1 or window or chunk < 1):
        raise ValueError(
            "A selection needs a block size, a key head for each query, and no window."
        )
    warps = rows * G * ceil_div(group, HEADS) * ceil_div(N, SLICE)
    wanted = ceil_div(WARPS_PER_PROCESSOR * p.runtime.processors, warps)
    splits = min(1 << (wanted - 1).bit_length(), MOST_SPLITS)
    parts, totals = (p.empty(rows, H, splits, width, dtype=FLOAT32) for width in (N, 2))
    split: dict[str, Argument] = {"parts": parts, "totals": totals, "splits": splits}
    common |= {"qkv": qkv, "cache": paged.cache, "selected": selected, "rows": rows, "G": G}
    common |= {"window": keys_in_window(window, longest), "top_k": top_k}
    common |= {"chunk": chunk if selected else longest}
    kernels = p.variant("cached_attention", HEAD_SIZE=N)
    blocks = ceil_div(32 * warps * splits, THREADS)
    p.launch(kernels, "cached_attention", blocks, THREADS, **common, **split)

    y, lanes = p.empty(rows, H * N), ceil_div(splits, MERGED)
    blocks = ceil_div(y.size // 4 * lanes, THREADS)
    split |= {"y": y, "count": rows * H, "lanes": lanes}
    p.launch(kernels, "cached_attention_merge", blocks, THREADS, **split)
    return y
