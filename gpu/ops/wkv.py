"""WKV by itself, with a state that can be carried in and out. The models use gated_wkv.py."""

from typing import NamedTuple

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.contract import expect_aligned
from gradgate.gpu.ops.spans import N, Spans
from gradgate.gpu.tensor import FLOAT32, Tensor, expect_shape


class WkvInputs(NamedTuple):
    """Each (rows,C). The decay is exp(-exp(w)), and w is at most -1/2, as the model makes it."""

    r: Tensor
    w: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor


class WkvResult(NamedTuple):
    y: Tensor
    final_state: Tensor | None
    trace: Tensor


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
    """With an initial `state` (B,H,N,N) there is a final one."""
    spans = Spans.of(p, span, positions, *x)
    result = WkvResult(p.empty(*x.v.shape), _like(p, spans, state), p.empty(*spans.trace_shape))
    tensors = x._asdict() | result._asdict()
    spans.launch(p, "wkv_forward", {}, positions=positions, state=state, **tensors)
    return result


@op
def wkv_backward(
    p: Program,
    dy: Tensor,
    x: WkvInputs,
    positions: Tensor,
    span: int,
    trace: Tensor,
    state: Tensor | None = None,
    dfinal_state: Tensor | None = None,
) -> WkvGradients:
    spans = Spans.of(p, span, positions, *x, dy)
    expect_shape(spans.trace_shape, trace)
    expect_shape((spans.B, spans.H, N, N), dfinal_state)
    expect_aligned(trace, dfinal_state)
    result = WkvGradients._make([*(p.empty(*dy.shape) for _ in x), _like(p, spans, state)])
    tensors = x._asdict() | result._asdict() | {"dfinal_state": dfinal_state}
    spans.launch(p, "wkv_backward", {}, dy=dy, positions=positions, trace=trace, **tensors)
    return result


def _like(p: Program, spans: Spans, state: Tensor | None) -> Tensor | None:
    expect_shape((spans.B, spans.H, N, N), state)
    expect_aligned(state)
    return state and p.empty(*state.shape, dtype=FLOAT32)
