"""RWKV-7's time mix between its matmuls, for one token of each of a decoder's sequences."""

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.launches import Argument
from gradgate.gpu.ops.contract import expect_aligned, expect_multiple
from gradgate.gpu.ops.gated_wkv import VECTORS, Projections
from gradgate.gpu.ops.slots import Places
from gradgate.gpu.ops.spans import N
from gradgate.gpu.tensor import Tensor, expect_shape

THREADS = 128


@op
def wkv_step(
    p: Program,
    x: Projections,
    vectors: Tensor,
    places: Places,
    states: Tensor,
    initial: Tensor | None = None,
) -> Tensor:
    """Moves the states (slots,H,N,N) on. A sequence starts from `initial` (1,H,N,N), or zero."""
    B, C = x.r.shape
    if (x.v_first is None) != (x.v_gate is None):
        raise ValueError("Give both v_first and v_gate, or neither.")
    expect_multiple(N, C)
    expect_shape((B, C), *x)
    expect_shape((B, 1), *places)
    expect_shape((len(VECTORS) - (x.v_first is None), C), vectors)
    expect_shape((1, C // N, N, N), states[:1], initial)
    expect_aligned(*x, vectors, states, initial)
    out = p.empty(B, C)
    own: dict[str, Argument] = {"vectors": vectors, "initial": initial, "states": states}
    own |= x._asdict() | places._asdict()
    p.launch(p.variant("wkv_step"), "wkv_step", B * C // N, THREADS, out=out, H=C // N, **own)
    return out
