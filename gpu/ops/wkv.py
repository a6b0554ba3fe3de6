"""WKV by itself, with a state that can be carried in and out. The models use gated_wkv.py."""

from typing import NamedTuple

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.contract import expect_aligned
from gradgate.gpu.ops.spans import N, Spans
from gradgate.gpu.tensor import FLOAT32, Tensor, expect_shape


class WkvInputs(NamedTuple):
    """WKV's inputs, each (rows,C). The decay is exp(-exp(w)), and the model keeps w <= -1/2."""

    r: Tensor
    w: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor


class WkvResult(NamedTuple):
    y: Tensor
    final_state: Tensor | None
    saved: Tensor


class WkvGradients(NamedTuple):
    dr: Tensor
    dw: Tensor
    dk: Tensor
    dv: Tensor
    da: Tensor
    db: Tensor
    dstate: Tensor | None


@op
def wkv_forward(
    p: Program, x: WkvInputs, positions: Tensor, span: int, state: Tensor | None = None
) -> WkvResult:
    """Runs the recurrence. It returns a final state only if given an initial one (B,H,N,N)."""
    spans = Spans.of(p, span, positions, *x)
    result = WkvResult(p.empty(*x.v.shape), _like(p, spans, state), p.empty(*spans.saved_shape))
    tensors = x._asdict() | result._asdict()
    spans.launch(p, "wkv_forward", positions=positions, state=state, **tensors)
    return result


@op
def wkv_backward(
    p: Program,
    dy: Tensor,
    x: WkvInputs,
    positions: Tensor,
    span: int,
    saved: Tensor,
    state: Tensor | None = None,
    dfinal_state: Tensor | None = None,
) -> WkvGradients:
    spans = Spans.of(p, span, positions, *x, dy)
    expect_shape(spans.saved_shape, saved)
    expect_shape((spans.B, spans.H, N, N), dfinal_state)
    expect_aligned(saved, dfinal_state)
    result = WkvGradients._make([*(p.empty(*dy.shape) for _ in x), _like(p, spans, state)])
    tensors = x._asdict() | result._asdict() | {"dfinal_state": dfinal_state}
    spans.launch(p, "wkv_backward", dy=dy, positions=positions, saved=saved, **tensors)
    return result


def _like(p: Program, spans: Spans, state: Tensor | None) -> Tensor | None:
    expect_shape((spans.B, spans.H, N, N), state)
    expect_aligned(state)
    return state and p.empty(*state.shape, dtype=FLOAT32)
