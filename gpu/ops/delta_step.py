"""The gated delta rule for one token of each of a decoder's sequences."""

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.contract import expect_aligned
from gradgate.gpu.ops.delta_gates import Gates
from gradgate.gpu.ops.delta_rule import DeltaHeads, Qkv, expect_heads
from gradgate.gpu.ops.slots import Places
from gradgate.gpu.tensor import Tensor, expect_shape

MOST_THREADS, PER_THREAD = 128, 32  # elements of a state


@op
def delta_step(
    p: Program, qkv: Qkv, gates: Gates, places: Places, states: Tensor, heads: DeltaHeads
) -> Tensor:
    """Moves the states (slots,H,N,N) on -> y (B,HN)."""
    (B, C), (N, group) = qkv.v.shape, heads
    expect_heads(N, C, group)
    expect_shape((B, C // group), qkv.q, qkv.k)
    expect_shape((B, H := C // N), *gates)
    expect_shape((B, 1), *places)
    expect_shape((H, N, N), states[0])
    expect_aligned(*qkv, states)
    y, threads = p.empty(B, C), min(N * N // PER_THREAD, MOST_THREADS)
    own = qkv._asdict() | gates._asdict() | places._asdict() | {"states": states, "y": y}
    kernels, blocks = p.variant("delta_step", HEAD_SIZE=N), B * C * N // (PER_THREAD * threads)
    p.launch(kernels, "delta_step", blocks, threads, H=H, group=group, **own)
    return y
