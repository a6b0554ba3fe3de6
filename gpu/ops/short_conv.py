"""What makes the gated delta rule's q, k and v: a short convolution, SiLU, and L2 norms."""

from dataclasses import replace

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.contract import expect_aligned
from gradgate.gpu.ops.delta_rule import DeltaHeads, Qkv, expect_heads
from gradgate.gpu.ops.reduce_partials import sum_partials
from gradgate.gpu.ops.row_blocks import RowBlocks
from gradgate.gpu.ops.slots import Places
from gradgate.gpu.sources import Variant
from gradgate.gpu.tensor import Tensor, expect_shape

TAPS = (2, 3, 4)


@op
def short_conv_forward(
    p: Program, x: Tensor, weight: Tensor, positions: Tensor, heads: DeltaHeads
) -> Qkv:
    """x (rows,(2G + H) N), weight (C,1,taps), positions (B,T)."""
    kernels, blocks, keys = _prepare(p, x, weight, positions, heads)
    qkv = Qkv(*(p.empty(blocks.rows, width) for width in (keys, keys, heads.group * keys)))
    tensors = {"x": x, "weight": weight, "positions": positions, **qkv._asdict()}
    blocks.launch(p, kernels, "short_conv_forward", keys=keys, **tensors)
    return qkv


@op
def short_conv_cached(
    p: Program, x: Tensor, weight: Tensor, places: Places, heads: DeltaHeads, past: Tensor
) -> Qkv:
    """The forward for a decoder's rows. `past` (slots,taps - 1,C) moves on to their ends."""
    kernels, blocks, keys = _prepare(p, x, weight, places.positions, heads)
    qkv = Qkv(*(p.empty(blocks.rows, width) for width in (keys, keys, heads.group * keys)))
    places.expect_rows()
    expect_shape((weight.shape[-1] - 1, blocks.C), past[0])
    expect_aligned(past)
    tensors = {"x": x, "weight": weight, "past": past, **places._asdict(), **qkv._asdict()}
    blocks, T = replace(blocks, chosen_height=1), places.slots.shape[1]
    blocks.launch(p, kernels, "short_conv_cached", keys=keys, T=T, **tensors)
    return qkv


@op
def short_conv_backward(
    p: Program,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    x: Tensor,
    weight: Tensor,
    positions: Tensor,
    heads: DeltaHeads,
    dweight: Tensor | None,
    accumulate: bool,
) -> Tensor:
    """Returns dx. A frozen weight has no `dweight`."""
    kernels, blocks, keys = _prepare(p, x, weight, positions, heads)
    expect_shape((blocks.rows, keys), dq, dk)
    expect_shape((blocks.rows, heads.group * keys), dv)
    expect_shape(weight.shape, dweight)
    expect_aligned(dq, dk, dv)
    dx, partial = p.empty(*x.shape), dweight and blocks.partial_sums(p, dweight)
    inputs = {"dq": dq, "dk": dk, "dv": dv, "x": x, "weight": weight, "positions": positions}
    blocks.launch(p, kernels, "short_conv_backward", dx=dx, partial=partial, keys=keys, **inputs)
    if partial and dweight:
        sum_partials(p, partial, dweight, accumulate)
    return dx


def _prepare(
    p: Program, x: Tensor, weight: Tensor, positions: Tensor, heads: DeltaHeads
) -> tuple[Variant, RowBlocks, int]:
    """Checks what both passes take -> the kernels, their blocks, and the width of q and of k."""
    (rows, C), taps, (N, group) = x.shape, weight.shape[-1], heads
    if taps not in TAPS:
        raise ValueError(f"Expected a number of taps among {TAPS}, not {taps}.")
    expect_heads(N, C, 2 + group)
    expect_shape((positions.size, C), x)
    expect_shape((C, 1, taps), weight)
    expect_aligned(x, weight)
    # Blocks are tall, since each also reads the rows beside it.
    blocks = RowBlocks(rows, C, chosen_height=min(max(rows // 256, 5), 29))
    return p.variant("short_conv", HEAD_SIZE=N, TAPS=taps), blocks, C // (2 + group)
