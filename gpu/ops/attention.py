"""Causal attention within documents: dense, or over the blocks that MoBA selected."""

from typing import NamedTuple

from gpu.launches import Argument
from gpu.program import Program, op
from gpu.tensor import FLOAT32, Tensor, ceil_div, expect_shape
from oracle.spec.config import HEAD_SIZE

PANEL = 64
THREADS = 128


class Pattern(NamedTuple):
    """Who sees whom. Without `selected` (B,T,H,top_k), attention is dense."""

    positions: Tensor
    selected: Tensor | None = None
    chunk: int = 0


class Attended(NamedTuple):
    y: Tensor
    log_total: Tensor


@op
def attention_forward(p: Program, qkv: Tensor, pattern: Pattern) -> Attended:
    """qkv (rows,3C) -> y (rows,C)."""
    blocks, H, common = _plan(qkv, pattern)
    rows = qkv.shape[0]
    result = Attended(p.empty(rows, H * HEAD_SIZE), p.empty(rows, H, dtype=FLOAT32))
    kernels = p.variant("attention")
    p.launch(kernels, "attention_forward", blocks, THREADS, **result._asdict(), **common)
    return result


@op
def attention_backward(
    p: Program, dy: Tensor, qkv: Tensor, pattern: Pattern, forward: Attended
) -> Tensor:
    """-> dqkv (rows,3C)."""
    blocks, _, common = _plan(qkv, pattern)
    expect_shape(forward.y.shape, dy)
    dqkv, agreement = p.empty(*qkv.shape), p.empty(*forward.log_total.shape, dtype=FLOAT32)
    common |= {"dy": dy, "log_total": forward.log_total, "agreement": agreement, "dqkv": dqkv}
    kernels = p.variant("attention")
    p.launch(kernels, "attention_query_gradients", blocks, THREADS, y=forward.y, **common)
    p.launch(kernels, "attention_key_gradients", blocks, THREADS, **common)
    return dqkv


def _plan(qkv: Tensor, pattern: Pattern) -> tuple[int, int, dict[str, Argument]]:
    (B, T), H = pattern.positions.shape, qkv.shape[1] // (3 * HEAD_SIZE)
    top_k = 0 if pattern.selected is None else pattern.selected.shape[-1]
    expect_shape((B * T, 3 * H * HEAD_SIZE), qkv)
    expect_shape((B, T, H, top_k), pattern.selected)
    common = {"qkv": qkv, **pattern._asdict(), "T": T, "H": H, "top_k": top_k}
    return B * H * ceil_div(T, PANEL), H, common
