"""Biases, the norms of heads and RoPE, on the output of the fused q/k/v matmul."""

import math
from typing import NamedTuple

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.launches import Argument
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


class RotaryOptions(NamedTuple):
    """What some families do otherwise.

    `offset` is added to the norms' weights. With `v_norm` the values are normalised too, without a
    weight. With `only_q`, k and v pass unchanged. A `q_table` replaces the table for the queries.
    """

    offset: float = 0.0
    v_norm: bool = False
    only_q: bool = False
    q_table: Tensor | None = None


PLAIN = RotaryOptions()


def geometry(N: int, pairs: int) -> tuple[int, int]:
    """The channels of one access, and the threads of a head, which may not be more than 32."""
    run = math.gcd(8, N // 2, pairs)
    return run, 1 << (N // 2 // run - 1).bit_length()


@op
def rotary_forward(
    p: Program,
    raw: Tensor,
    table: Tensor,
    vectors: HeadVectors,
    heads: Heads,
    eps: float,
    options: RotaryOptions = PLAIN,
) -> Tensor:
    """raw (rows,(H + 2G) N), table (rows,2,pairs) -> qkv, in raw's shape."""
    qkv, kernels = p.empty(*raw.shape), _Kernels(p, raw, table, vectors, heads, eps, options)
    kernels.launch("rotary_forward", raw=raw, bias=vectors.bias, qkv=qkv)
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
    options: RotaryOptions = PLAIN,
) -> None:
    """Turns `dqkv` into the gradient of `raw`. Only the norms need `raw` itself."""
    C, (H, G), (dbias, dq_norm, dk_norm) = dqkv.shape[1], heads.counts(dqkv), gradients
    expect_shape(dqkv.shape, raw)
    if vectors.q_norm and not raw:
        raise ValueError("The norms' backward needs `raw`.")
    if any(gradients) and [*map(bool, gradients)] != [*map(bool, vectors)]:
        raise ValueError("Give a gradient for each of the vectors, or for none.")
    kernels = _Kernels(p, dqkv, table, vectors, heads, eps, options)
    partial = p.empty(kernels.blocks.count, C, dtype=FLOAT32) if any(gradients) else None
    kernels.launch("rotary_backward", dqkv=dqkv, raw=raw, partial=partial)
    if partial and dbias:
        sum_partials(p, partial, dbias, accumulate)
    if partial and dq_norm:
        by_head = p.empty(H + 2 * G, heads.N, dtype=FLOAT32)
        sum_partials(p, partial, by_head.reshape(C), accumulate=False)
        sum_partials(p, by_head[:H], dq_norm, accumulate)
        if dk_norm:
            sum_partials(p, by_head[H : H + G], dk_norm, accumulate)


class _Kernels:
    """Checks the arguments that both passes take, and launches `rotary.cu`'s kernels."""

    def __init__(
        self,
        p: Program,
        like: Tensor,
        table: Tensor,
        vectors: HeadVectors,
        heads: Heads,
        eps: float,
        options: RotaryOptions,
    ) -> None:
        (rows, C), (H, G), N, pairs = like.shape, heads.counts(like), heads.N, table.shape[-1]
        (bias, q_norm, k_norm), (run, lanes) = vectors, geometry(N, pairs)
        expect_shape((rows, 2, pairs), table, options.q_table)
        expect_shape((C,), bias)
        expect_shape((N,), q_norm, k_norm)
        expect_aligned(table, options.q_table, *vectors)
        if 2 * pairs > N or lanes > 32:
            raise ValueError(f"Cannot rotate {pairs} pairs in a head of {N}.")
        if bool(k_norm) != bool(q_norm and not options.only_q) or (bias and q_norm):
            raise ValueError("Give the bias, or a norm for all that is rotated, or neither.")
        if options.v_norm and not k_norm:
            raise ValueError("The values are normalised only if the keys are.")
        defines = {
            "BIAS": int(bool(bias)),
            "NORM": int(bool(q_norm)),
            "RUN": run,
            "HEAD_LANES": lanes,
        }
        self._p, self._variant = p, p.variant("rotary", HEAD_SIZE=N, **defines)
        self.blocks = RowBlocks(rows, (H + 2 * G) * lanes, channels=1)
        rotated = H if options.only_q else H + G
        self._arguments: dict[str, Argument] = {
            "table": table,
            "q_table": options.q_table or table,
            "q_norm": q_norm,
            "k_norm": k_norm,
            "eps": eps,
            "offset": options.offset,
            "H": H,
            "rotated": rotated,
            "normed": rotated + G * options.v_norm,
            "pairs": pairs,
        }

    def launch(self, kernel: str, **tensors: Tensor | None) -> None:
        expect_aligned(*tensors.values())
        self.blocks.launch(self._p, self._variant, kernel, **self._arguments, **tensors)
