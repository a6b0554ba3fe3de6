"""RWKV-7's time mix between its matmuls, fused: the gates, WKV and the readout."""

from typing import NamedTuple

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.carried_state import NO_CARRY, CarriedState
from gradgate.gpu.ops.contract import expect_aligned
from gradgate.gpu.ops.reduce_partials import sum_partials
from gradgate.gpu.ops.spans import N, Spans
from gradgate.gpu.tensor import FLOAT32, Tensor, expect_shape

# The rows of `vectors`, in gates.cuh's order. Layer 0 lacks the last.
VECTORS = ("ln_x.weight", "ln_x.bias", "r_k", "w0", "a0", "k_k", "k_a", "v0")


class Projections(NamedTuple):
    """The time mix's projections, each (rows,C). Layer 0 has neither `v_first` nor `v_gate`."""

    r: Tensor
    raw_k: Tensor
    raw_w: Tensor
    raw_a: Tensor
    raw_v: Tensor
    g: Tensor
    v_first: Tensor | None = None
    v_gate: Tensor | None = None


class GatedWkvResult(NamedTuple):
    """The gated output. WKV's own output `y`, and `saved`, are only for the backward."""

    out: Tensor
    y: Tensor | None
    saved: Tensor | None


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
    carry: CarriedState = NO_CARRY,
) -> GatedWkvResult:
    spans, out = _plan(p, x, vectors, positions, span, carry), p.empty(*x.r.shape)
    result = GatedWkvResult(out, None, None)
    if training:
        result = GatedWkvResult(out, p.empty(*out.shape), p.empty(*spans.saved_shape))
    tensors = x._asdict() | result._asdict()
    spans.launch(
        p,
        "gated_wkv_forward",
        vectors=vectors,
        positions=positions,
        before=carry.before,
        learnt=carry.learnt,
        resumes=_resumes(carry),
        after=carry.after,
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
    saved: Tensor,
    dr: Tensor,
    draw_k: Tensor,
    dvectors: Tensor | None,
    accumulate: bool,
    carry: CarriedState = NO_CARRY,
) -> ProjectionGradients:
    """`dv_later` is later layers' gradient of `v_first`. Layer 0 adds it to its `draw_v`."""
    spans = _plan(p, x, vectors, positions, span, carry, dout, dv_later, y, dr, draw_k)
    expect_shape(spans.saved_shape, saved)
    expect_aligned(saved)
    others = (tensor and p.empty(*dout.shape) for tensor in x[2:])
    result = ProjectionGradients._make([dr, draw_k, *others])
    partial = p.empty(spans.warpgroups, *vectors.shape, dtype=FLOAT32)
    spans.launch(
        p,
        "gated_wkv_backward",
        **(x._asdict() | result._asdict()),
        dout=dout,
        dv_later=dv_later,
        vectors=vectors,
        positions=positions,
        y=y,
        saved=saved,
        dafter=carry.dafter,
        resumes=_resumes(carry),
        dbefore=carry.dbefore,
        partial=partial,
    )
    if dvectors:
        sum_partials(p, partial, dvectors, accumulate)
    return result


def _resumes(carry: CarriedState) -> bool:
    """Whether the rows are later segments, whose first tokens may begin documents."""
    return carry.in_use and not carry.learnt


def _plan(
    p: Program,
    x: Projections,
    vectors: Tensor,
    positions: Tensor,
    span: int,
    carry: CarriedState,
    *others: Tensor | None,
) -> Spans:
    if (x.v_first is None) != (x.v_gate is None):
        raise ValueError("Give both v_first and v_gate, or neither.")
    spans = Spans.of(p, span, positions, *x, *others)
    expect_shape((len(VECTORS) - (x.v_first is None), spans.H * N), vectors)
    expect_aligned(vectors)
    carry.expect_shape(spans.B, spans.H, N, N)
    return spans
