"""MoBA's block selection."""

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.launches import Argument
from gradgate.gpu.ops.attention import Pattern
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.tensor import INT32, Tensor, ceil_div, expect_shape
from gradgate.oracle.spec.layers import HEAD_SIZE

HEAD_SIZES = (64, 128)
THREADS, TILE = 128, 16
QUERIES = 64  # per thread block


def attention_pattern(
    p: Program,
    qkv: Tensor,
    positions: Tensor,
    chunk: int,
    top_k: int,
    window: int = 0,
    N: int = HEAD_SIZE,
) -> Pattern:
    """Returns the mask: dense if `top_k` is 0, or if the rows are too short to skip a block."""
    if 0 < top_k < ceil_div(positions.shape[1], chunk) - 1:
        return Pattern(positions, moba_select(p, qkv, positions, chunk, top_k, N), chunk, window)
    return Pattern(positions, window=window)


@op
def moba_select(
    p: Program, qkv: Tensor, positions: Tensor, chunk: int, top_k: int, N: int = HEAD_SIZE
) -> Tensor:
    """qkv (rows,3HN) -> selected (B,T,H,top_k). A row holds at least one whole block."""
    if N not in HEAD_SIZES:
        raise ValueError(f"MoBA needs a head size among {HEAD_SIZES}, not {N}.")
    (B, T), H = positions.shape, qkv.shape[1] // (3 * N)
    expect_multiple(3 * N, qkv.shape[1])
    expect_shape((B * T, 3 * H * N), qkv)
    expect_aligned(qkv)
    if top_k < 1 or not 0 < chunk <= T:
        raise ValueError(f"Cannot select {top_k} blocks of {chunk} tokens from a row of {T}.")
    slots, terms = B * H * (T // chunk), 3 if p.precision == "fast" else 1
    means = p.empty(B, H, ceil_div(T // chunk, TILE), TILE * terms * N)
    selected = p.empty(B, T, H, top_k, dtype=INT32)
    kernels = p.variant("moba", HEAD_SIZE=N, TOP_K=top_k)
    common: dict[str, Argument] = {"qkv": qkv, "positions": positions, "means": means}
    common |= {"T": T, "H": H, "chunk": chunk}
    p.launch(kernels, "moba_means", slots, N, **common)
    blocks = B * H * ceil_div(T, QUERIES)
    p.launch(kernels, "moba_select", blocks, THREADS, selected=selected, **common)
    return selected
