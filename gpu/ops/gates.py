"""The time-mix's gates, and after block 0 its value blend."""

from typing import NamedTuple

from gpu.ops.contract import expect_aligned, expect_multiple
from gpu.ops.sum_strips import Strips, add_up
from gpu.program import Program, op
from gpu.sources import Variant
from gpu.tensor import Tensor, expect_shape
from oracle.spec.config import HEAD_SIZE


class Raw(NamedTuple):
    """The projections, each (rows,C). Block 0 has neither `v_first` nor `v_gate`."""

    raw_k: Tensor
    raw_w: Tensor
    raw_a: Tensor
    raw_v: Tensor
    v_first: Tensor | None
    v_gate: Tensor | None


class Gated(NamedTuple):
    w: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor


class GatedGradients(NamedTuple):
    dw: Tensor
    dk: Tensor
    dv: Tensor
    da: Tensor
    db: Tensor


class RawGradients(NamedTuple):
    draw_k: Tensor
    draw_w: Tensor
    draw_a: Tensor
    draw_v: Tensor
    dv_first: Tensor | None
    dv_gate: Tensor | None


@op
def gates_forward(p: Program, raw: Raw, vectors: Tensor) -> Gated:
    """vectors: w0, a0, k_k, k_a and, after block 0, v0."""
    strips, kernels = _plan(p, raw, vectors)
    w, k, v, a, b = (p.empty(strips.rows, strips.C) for _ in Gated._fields)
    blends = raw.v_first is not None
    p.launch(
        kernels,
        "gates_forward",
        *strips.grid_and_block,
        **raw._asdict(),
        vectors=vectors,
        w=w,
        k=k,
        a=a,
        b=b,
        v=v if blends else None,
        **strips.arguments,
    )
    return Gated(w, k, v if blends else raw.raw_v, a, b)


@op
def gates_backward(
    p: Program,
    d: GatedGradients,
    dv_later: Tensor | None,
    raw: Raw,
    vectors: Tensor,
    draw_k: Tensor,
    dvectors: Tensor,
    accumulate: bool,
) -> RawGradients:
    """`dv_later` is what later blocks want of `v_first`. Block 0 adds it to its `draw_v`."""
    strips, kernels = _plan(p, raw, vectors)
    shape = raw.raw_k.shape
    expect_shape(shape, *d, dv_later, draw_k)
    expect_aligned(*d, dv_later, draw_k)
    dv_first, dv_gate = (None if raw.v_first is None else p.empty(*shape) for _ in range(2))
    draw_w, draw_a, draw_v = (p.empty(*shape) for _ in range(3))
    result = RawGradients(draw_k, draw_w, draw_a, draw_v, dv_first, dv_gate)
    partial = strips.partial_sums(p, vectors)
    p.launch(
        kernels,
        "gates_backward",
        *strips.grid_and_block,
        **(d._asdict() | raw._asdict() | result._asdict()),
        dv_later=dv_later,
        vectors=vectors,
        partial=partial,
        **strips.arguments,
    )
    add_up(p, partial, dvectors, accumulate)
    return result


def _plan(p: Program, raw: Raw, vectors: Tensor) -> tuple[Strips, Variant]:
    strips, blends = Strips(*raw.raw_k.shape), int(raw.v_first is not None)
    expect_shape(raw.raw_k.shape, *raw)
    expect_shape((4 + blends, strips.C), vectors)
    expect_multiple(HEAD_SIZE, strips.C)
    expect_aligned(*raw, vectors)
    if (raw.v_first is None) != (raw.v_gate is None):
        raise ValueError("Give both v_first and v_gate, or neither.")
    return strips, p.variant("gates", BLEND=blends)
