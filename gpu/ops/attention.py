"""Causal attention within documents: dense, or over the blocks that MoBA selected."""

from typing import NamedTuple

from gpu.ops.contract import expect_aligned, expect_multiple
from gpu.program import Program, op
from gpu.tensor import FLOAT32, Tensor, ceil_div, expect_shape
from oracle.spec.config import HEAD_SIZE

PANEL = 64
THREADS = 128
HEAD_SIZES = (16, 32, 64, 128)


class Heads(NamedTuple):
    """A row of qkv holds the query heads, then the keys', then the values', all of size N.

    `group` neighbouring query heads share a key and a value head.
    """

    N: int = HEAD_SIZE
    group: int = 1

    def counts(self, qkv: Tensor) -> tuple[int, int]:
        """How many query heads there are, and how many key/value heads."""
        if self.N not in HEAD_SIZES:
            raise ValueError(f"Expected a head size among {HEAD_SIZES}, not {self.N}.")
        (_, width), per_group = qkv.shape, (self.group + 2) * self.N
        expect_multiple(per_group, width)
        G = width // per_group
        return G * self.group, G


RWKV_HEADS = Heads()


class Pattern(NamedTuple):
    """Who sees whom. Without `selected` (B,T,H,top_k), attention is dense."""

    positions: Tensor
    selected: Tensor | None = None
    chunk: int = 0


class Attended(NamedTuple):
    y: Tensor
    log_total: Tensor


@op
def attention_forward(
    p: Program, qkv: Tensor, pattern: Pattern, heads: Heads = RWKV_HEADS
) -> Attended:
    """qkv (rows,(H + 2G) N) -> y (rows,HN)."""
    rows, (H, _) = qkv.shape[0], heads.counts(qkv)
    result = Attended(p.empty(rows, H * heads.N), p.empty(rows, H, dtype=FLOAT32))
    _launch(p, "attention_forward", H, qkv, pattern, heads, **result._asdict())
    return result


@op
def attention_backward(
    p: Program,
    dy: Tensor,
    qkv: Tensor,
    pattern: Pattern,
    forward: Attended,
    heads: Heads = RWKV_HEADS,
) -> Tensor:
    """-> dqkv."""
    H, G = heads.counts(qkv)
    expect_shape((qkv.shape[0], H * heads.N), dy, forward.y)
    expect_shape((qkv.shape[0], H), forward.log_total)
    dqkv, agreement = p.empty(*qkv.shape), p.empty(*forward.log_total.shape, dtype=FLOAT32)
    common = {"dy": dy, "log_total": forward.log_total, "agreement": agreement, "dqkv": dqkv}
    _launch(p, "attention_query_gradients", H, qkv, pattern, heads, y=forward.y, **common)
    _launch(p, "attention_key_gradients", G, qkv, pattern, heads, **common)
    return dqkv


def _launch(
    p: Program,
    kernel: str,
    blocks_per_panel: int,
    qkv: Tensor,
    pattern: Pattern,
    heads: Heads,
    **tensors: Tensor,
) -> None:
    (B, T), (H, _) = pattern.positions.shape, heads.counts(qkv)
    top_k = 0 if pattern.selected is None else pattern.selected.shape[-1]
    expect_shape((B * T, qkv.shape[1]), qkv)
    expect_shape((B, T, H, top_k), pattern.selected)
    expect_aligned(qkv, *tensors.values())
    if top_k and not pattern.chunk:
        raise ValueError("A selection of blocks needs their size.")
    p.launch(
        p.variant("attention", HEAD_SIZE=heads.N),
        kernel,
        B * blocks_per_panel * ceil_div(T, PANEL),
        THREADS,
        2 * PANEL * (heads.N + 8) * p.real.itemsize,
        qkv=qkv,
        T=T,
        H=H,
        group=heads.group,
        top_k=top_k,
        **pattern._asdict(),
        **tensors,
    )
