"""WKV, in chunks on tensor cores."""

from typing import NamedTuple

from gpu.launches import Argument
from gpu.ops.contract import expect_aligned, expect_multiple
from gpu.program import Program, op
from gpu.tensor import FLOAT32, Tensor, ceil_div, expect_shape
from oracle.spec.config import HEAD_SIZE

N = HEAD_SIZE
CHUNK = 16
THREADS = 128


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
    trace: Tensor | None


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
    p: Program, x: WkvInputs, positions: Tensor, state: Tensor | None = None, training: bool = True
) -> WkvResult:
    """With an initial `state` (B,H,N,N) there is a final one. Training leaves a `trace`."""
    B, T, H = _sizes(x, positions, state)
    result = WkvResult(
        y=p.empty(*x.v.shape),
        final_state=None if state is None else p.empty(*state.shape, dtype=FLOAT32),
        trace=p.empty(B * H, ceil_div(T, CHUNK), N + CHUNK, N) if training else None,
    )
    p.launch(
        p.variant("wkv"),
        "wkv_forward",
        B * H,
        THREADS,
        _shared_bytes(p),
        **(x._asdict() | result._asdict()),
        positions=positions,
        state=state,
        T=T,
        H=H,
    )
    return result


@op
def wkv_backward(
    p: Program,
    dy: Tensor,
    x: WkvInputs,
    positions: Tensor,
    trace: Tensor,
    state: Tensor | None = None,
    dfinal_state: Tensor | None = None,
    dr: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
) -> WkvGradients:
    """If `dr`, `dk` and `dv` are given, all three, they are added to."""
    B, T, H = _sizes(x, positions, state, dfinal_state)
    expect_shape(x.v.shape, dy, dr, dk, dv)
    expect_shape((B * H, ceil_div(T, CHUNK), N + CHUNK, N), trace)
    expect_aligned(dy, dr, dk, dv, trace)
    if not (dr is None) == (dk is None) == (dv is None):
        raise ValueError("Give all of dr, dk and dv, or none.")
    common: dict[str, Argument] = {"positions": positions, "dy": dy, "T": T, "H": H}
    common["dtrace"] = p.empty(*trace.shape)
    common |= {"r": x.r, "w": x.w, "k": x.k, "a": x.a, "b": x.b, "accumulate": dr is not None}
    dr, dw, dk, dv, da, db = (d or p.empty(*dy.shape) for d in (dr, None, dk, dv, None, None))
    dstate = None if state is None else p.empty(*state.shape, dtype=FLOAT32)
    p.launch(
        p.variant("wkv"),
        "wkv_backward",
        B * H,
        THREADS,
        _shared_bytes(p),
        dfinal_state=dfinal_state,
        dv=dv,
        dstate=dstate,
        **common,
    )
    p.launch(
        p.variant("wkv"),
        "wkv_key_gradients",
        B * H * ceil_div(T, CHUNK),
        THREADS,
        v=x.v,
        trace=trace,
        dr=dr,
        dw=dw,
        dk=dk,
        da=da,
        db=db,
        **common,
    )
    return WkvGradients(dr, dw, dk, dv, da, db, dstate)


def _sizes(x: WkvInputs, positions: Tensor, *states: Tensor | None) -> tuple[int, int, int]:
    (B, T), H = positions.shape, x.r.shape[1] // N
    expect_multiple(N, x.r.shape[1])
    expect_shape((B * T, H * N), *x)
    expect_shape((B, H, N, N), *states)
    expect_aligned(*x, *states)
    return B, T, H


def _shared_bytes(p: Program) -> int:
    """Four of wkv_scan.cuh's Prepared: 20 operands, a float32 tile, the decay, the documents."""
    return 4 * (20 * CHUNK * CHUNK * p.real.itemsize + 4 * (CHUNK * CHUNK + N) + 16)
