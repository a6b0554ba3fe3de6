"""Gated DeltaNet's last step: an RMSNorm of each head, times silu(z)."""

from typing import NamedTuple

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.contract import expect_aligned
from gradgate.gpu.ops.delta_rule import expect_heads
from gradgate.gpu.ops.reduce_partials import sum_partials
from gradgate.gpu.ops.row_blocks import RowBlocks
from gradgate.gpu.tensor import FLOAT32, Tensor, expect_shape

CHANNELS = 8


class GatedNormGradients(NamedTuple):
    """The gradients, and the forward's result again."""

    dx: Tensor
    dz: Tensor
    y: Tensor


@op
def gated_norm_forward(p: Program, x: Tensor, z: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x, z (rows,HN), weight (N) -> (rows,HN)."""
    y = p.empty(*x.shape)
    _launch(p, "gated_norm_forward", x, z, weight, eps, y=y)
    return y


@op
def gated_norm_backward(
    p: Program,
    dy: Tensor,
    x: Tensor,
    z: Tensor,
    weight: Tensor,
    eps: float,
    dweight: Tensor | None,
    accumulate: bool,
) -> GatedNormGradients:
    """A frozen weight has no `dweight`."""
    expect_shape(x.shape, dy)
    expect_shape(weight.shape, dweight)
    (rows, C), results = x.shape, GatedNormGradients(*(p.empty(*x.shape) for _ in range(3)))
    partial = dweight and p.empty(RowBlocks(rows, C).count, C, dtype=FLOAT32)
    tensors = {"dy": dy, "partial": partial, **results._asdict()}
    _launch(p, "gated_norm_backward", x, z, weight, eps, **tensors)
    if partial and dweight:
        by_head = p.empty(C, dtype=FLOAT32)
        sum_partials(p, partial, by_head, accumulate=False)
        sum_partials(p, by_head.reshape(-1, weight.size), dweight, accumulate)
    return results


def _launch(
    p: Program, name: str, x: Tensor, z: Tensor, weight: Tensor, eps: float, **own: Tensor | None
) -> None:
    (rows, C), (N,) = x.shape, weight.shape
    expect_heads(N, C)
    expect_shape(x.shape, z)
    expect_aligned(x, z, weight, *own.values())
    blocks, kernels = RowBlocks(rows, C, CHANNELS), p.variant("gated_norm", HEAD_SIZE=N)
    blocks.launch(p, kernels, name, x=x, z=z, weight=weight, eps=eps, **own)
