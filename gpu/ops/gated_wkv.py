"""All that the time-mix does between its products: the gates, WKV and the readout."""

from typing import NamedTuple

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.carried_state import NO_CARRY, CarriedState
from gradgate.gpu.ops.contract import expect_aligned
from gradgate.gpu.ops.reduce_partials import add_up
from gradgate.gpu.ops.spans import N, Spans
from gradgate.gpu.tensor import FLOAT32, Tensor, expect_shape

# The rows of `vectors`, in gates.cuh's order. Block 0 lacks the last.
VECTORS = ("ln_x.weight", "ln_x.bias", "r_k", "w0", "a0", "k_k", "k_a", "v0")


class Projections(NamedTuple):
    """Each (rows,C). Block 0 has neither `v_first` nor `v_gate`."""

    r: Tensor
    raw_k: Tensor
    raw_w: Tensor
    raw_a: Tensor
    raw_v: Tensor
    g: Tensor
    v_first: Tensor | None = None
    v_gate: Tensor | None = None


class Mixed(NamedTuple):
    """WKV's own output `y`, and its `trace`, are only for the backward."""

    out: Tensor
    y: Tensor | None
    trace: Tensor | None


class ProjectionGradients(NamedTuple):
    dr: Tensor
    draw_k: Tensor
    draw_w: Tensor
    draw_a: Tensor
    draw_v: Tensor
    dg: Tensor
    dv_first: Tensor | None
    dv_gate: Tensor | None


@op
def gated_wkv_forward(
    p: Program,
    x: Projections,
    vectors: Tensor,
    positions: Tensor,
    span: int,
    training: bool = True,
    seam: CarriedState = NO_CARRY,
) -> Mixed:
    spans, out = _plan(p, x, vectors, positions, span, seam), p.empty(*x.r.shape)
    result = Mixed(out, None, None)
    if training:
        result = Mixed(out, p.empty(*out.shape), p.empty(*spans.trace_shape))
    tensors = x._asdict() | result._asdict()
    spans.launch(
        p,
        "gated_wkv_forward",
        {"SEAM": int(seam.is_open)},
        vectors=vectors,
        positions=positions,
        before=seam.before,
        learnt=seam.learnt,
        after=seam.after,
        **tensors,
    )
    return result


@op
def gated_wkv_backward(
    p: Program,
    dout: Tensor,
    dv_later: Tensor | None,
    x: Projections,
    vectors: Tensor,
    positions: Tensor,
    span: int,
    y: Tensor,
    trace: Tensor,
    dr: Tensor,
    draw_k: Tensor,
    dvectors: Tensor | None,
    accumulate: bool,
    seam: CarriedState = NO_CARRY,
) -> ProjectionGradients:
    """`dv_later` is what later blocks want of `v_first`. Block 0 adds it to its `draw_v`."""
    spans = _plan(p, x, vectors, positions, span, seam, dout, dv_later, y, dr, draw_k)
    expect_shape(spans.trace_shape, trace)
    expect_aligned(trace)
    others = (tensor and p.empty(*dout.shape) for tensor in x[2:])
    result = ProjectionGradients._make([dr, draw_k, *others])
    partial = p.empty(spans.count, *vectors.shape, dtype=FLOAT32)
    spans.launch(
        p,
        "gated_wkv_backward",
        {"SEAM": int(seam.is_open)},
        **(x._asdict() | result._asdict()),
        dout=dout,
        dv_later=dv_later,
        vectors=vectors,
        positions=positions,
        y=y,
        trace=trace,
        dafter=seam.dafter,
        learnt=seam.learnt,
        dbefore=seam.dbefore,
        partial=partial,
    )
    if dvectors:
        add_up(p, partial, dvectors, accumulate)
    return result


def _plan(
    p: Program,
    x: Projections,
    vectors: Tensor,
    positions: Tensor,
    span: int,
    seam: CarriedState,
    *others: Tensor | None,
) -> Spans:
    if (x.v_first is None) != (x.v_gate is None):
        raise ValueError("Give both v_first and v_gate, or neither.")
    spans = Spans.of(p, span, positions, *x, *others)
    expect_shape((len(VECTORS) - (x.v_first is None), spans.H * N), vectors)
    expect_aligned(vectors)
    seam.expect_shape(spans.B, spans.H, N, N)
    return spans
