"""Qwen2's biases, Qwen3's q/k norm and RoPE, on the output of the fused q/k/v matmul."""

from typing import NamedTuple

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.attention import Heads
from gradgate.gpu.ops.contract import expect_aligned
from gradgate.gpu.ops.reduce_partials import sum_partials
from gradgate.gpu.ops.row_blocks import RowBlocks
from gradgate.gpu.tensor import FLOAT32, Tensor, expect_shape


class HeadVectors(NamedTuple):
    """A model has the bias (a whole row of qkv), or the two norms' weights (N), or neither."""

    bias: Tensor | None = None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None


class HeadGradients(NamedTuple):
    """The gradients of `HeadVectors`, or None where those are frozen or absent."""

    dbias: Tensor | None = None
    dq_norm: Tensor | None = None
    dk_norm: Tensor | None = None


@op
def rotary_forward(
    p: Program, raw: Tensor, table: Tensor, vectors: HeadVectors, heads: Heads, eps: float
) -> Tensor:
    """raw (rows,(H + 2G) N), table (rows,2,N/2) -> qkv, in raw's shape."""
    qkv = p.empty(*raw.shape)
    _launch(p, "rotary_forward", raw, table, vectors, heads, eps, raw=raw, qkv=qkv)
    return qkv


@op
def rotary_backward(
    p: Program,
    dqkv: Tensor,
    raw: Tensor | None,
    table: Tensor,
    vectors: HeadVectors,
    heads: Heads,
    eps: float,
    gradients: HeadGradients,
    accumulate: bool,
) -> None:
    """Turns `dqkv` into the gradient of `raw`. Only the norms need `raw` itself."""
    (rows, C), (H, G), (dbias, dq_norm, dk_norm) = dqkv.shape, heads.counts(dqkv), gradients
    expect_shape(dqkv.shape, raw)
    if vectors.q_norm and not raw:
        raise ValueError("The norms' backward needs `raw`.")
    if any(gradients) and [*map(bool, gradients)] != [*map(bool, vectors)]:
        raise ValueError("Give a gradient for each of the vectors, or for none.")
    partial = p.empty(RowBlocks(rows, C).count, C, dtype=FLOAT32) if any(gradients) else None
    tensors = {"dqkv": dqkv, "raw": raw, "partial": partial}
    _launch(p, "rotary_backward", dqkv, table, vectors, heads, eps, **tensors)
    if partial and dbias:
        sum_partials(p, partial, dbias, accumulate)
    if partial and dq_norm and dk_norm:
        by_head = p.empty(H + 2 * G, heads.N, dtype=FLOAT32)
        sum_partials(p, partial, by_head.reshape(C), accumulate=False)
        sum_partials(p, by_head[:H], dq_norm, accumulate)
        sum_partials(p, by_head[H : H + G], dk_norm, accumulate)


def _launch(
    p: Program,
    kernel: str,
    like: Tensor,
    table: Tensor,
    vectors: HeadVectors,
    heads: Heads,
    eps: float,
    **tensors: Tensor | None,
) -> None:
    blocks, (H, G) = RowBlocks(*like.shape), heads.counts(like)
    expect_shape((blocks.rows, 2, heads.N // 2), table)
    expect_shape((blocks.C,), vectors.bias)
    expect_shape((heads.N,), vectors.q_norm, vectors.k_norm)
    expect_aligned(table, *vectors, *tensors.values())
    if bool(vectors.q_norm) != bool(vectors.k_norm) or (vectors.bias and vectors.q_norm):
        raise ValueError("Give the bias, or both norms, or neither.")
    defines = {"BIAS": int(bool(vectors.bias)), "NORM": int(bool(vectors.q_norm))}
    arguments = tensors | vectors._asdict() | blocks.arguments
    kernels = p.variant("rotary", HEAD_SIZE=heads.N, **defines)
    grid, block = blocks.grid_and_block
    p.launch(kernels, kernel, grid, block, table=table, eps=eps, H=H, G=G, **arguments)
