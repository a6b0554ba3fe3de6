"""The time-mix's readout: group norm, bonus and gate."""

from typing import NamedTuple

from gpu.ops.contract import expect_aligned, expect_multiple
from gpu.ops.sum_strips import Strips, add_up
from gpu.program import Program, op
from gpu.tensor import Tensor, expect_shape
from oracle.spec.config import HEAD_SIZE


class ReadoutInputs(NamedTuple):
    """Each (rows,C)."""

    y: Tensor
    r: Tensor
    k: Tensor
    v: Tensor
    g: Tensor


class ReadoutGradients(NamedTuple):
    dy: Tensor
    dr: Tensor
    dk: Tensor
    dv: Tensor
    dg: Tensor


@op
def readout_forward(p: Program, x: ReadoutInputs, vectors: Tensor) -> Tensor:
    """vectors: the norm's weight and bias, and r_k."""
    strips, out = _plan(x, vectors), p.empty(*x.y.shape)
    p.launch(
        p.variant("readout"),
        "readout_forward",
        *strips.grid_and_block,
        **x._asdict(),
        vectors=vectors,
        out=out,
        **strips.arguments,
    )
    return out


@op
def readout_backward(
    p: Program,
    dout: Tensor,
    x: ReadoutInputs,
    vectors: Tensor,
    dr: Tensor,
    dvectors: Tensor,
    accumulate: bool,
) -> ReadoutGradients:
    strips = _plan(x, vectors)
    expect_shape(x.y.shape, dout, dr)
    expect_aligned(dout, dr)
    dy, dk, dv, dg = (p.empty(*x.y.shape) for _ in range(4))
    result, partial = ReadoutGradients(dy, dr, dk, dv, dg), strips.partial_sums(p, vectors)
    p.launch(
        p.variant("readout"),
        "readout_backward",
        *strips.grid_and_block,
        **(x._asdict() | result._asdict()),
        dout=dout,
        vectors=vectors,
        partial=partial,
        **strips.arguments,
    )
    add_up(p, partial, dvectors, accumulate)
    return result


def _plan(x: ReadoutInputs, vectors: Tensor) -> Strips:
    strips = Strips(*x.y.shape)
    expect_shape(x.y.shape, *x)
    expect_shape((3, strips.C), vectors)
    expect_multiple(HEAD_SIZE, strips.C)
    expect_aligned(*x, vectors)
    return strips
