"""Plain matmuls on FP8, for any sizes. Hopper's fused ones are in `hopper_matmul.py`."""

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.launches import Argument
from gradgate.gpu.ops import hopper_matmul as hopper
from gradgate.gpu.ops.fp8 import RUN, Fp8Matrix, Output
from gradgate.gpu.ops.hopper_matmul import Scales
from gradgate.gpu.tensor import FLOAT32, WIDEST_ACCESS, Tensor, ceil_div, expect_shape
from gradgate.oracle.spec.fp8 import BLOCK

THREADS, SHARED_BYTES = 256, 4 * BLOCK * (BLOCK + 16)  # as in fp8_matmul.cu

# Estimates in the time that Hopper takes for one block of a tile's sum: what a tile costs besides,
# what a further launch does, and the bytes that memory moves meanwhile.
TILE_COST, LAUNCH_COST, STEP_BYTES = 3, 4, 2.5e6
MOST_PARTS = 16


@op
def fp8_matmul(
    p: Program,
    a: Tensor,
    b: Tensor,
    scales: Scales,
    add: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """out = a bᵀ + add, where b is tiled. `add` may be `out` only in float32."""
    (m, k), n = a.shape, b.shape[0]
    out = p.empty(m, n) if out is None else out
    assert scales.a_scales and scales.b_scales
    Fp8Matrix(a, scales.a_scales).expect(m, k)
    Fp8Matrix(b, scales.b_scales).expect(n, k)
    expect_shape((m, n), out, add)
    factors, is_wide = hopper.Factors(a, b, scales), out.dtype == FLOAT32
    if add == out and not is_wide:
        raise TypeError("Only float32 can be added to in place.")
    arguments: dict[str, Argument] = dict.fromkeys(("add", "out", "wide_add", "wide_out"))
    arguments |= {"wide_add": add, "wide_out": out} if is_wide else {"add": add, "out": out}

    if not p.hopper or n % RUN or any(x.offset % WIDEST_ACCESS for x in (out, add) if x):
        tiles = ceil_div(m, BLOCK) * ceil_div(n, BLOCK)
        arguments |= {"a": a, "b": b, "m": m, "n": n, "k": k, **scales._asdict()}
        p.launch(p.variant("fp8_matmul"), "fp8_matmul", tiles, THREADS, SHARED_BYTES, **arguments)
    elif (parts := _parts(p, m, n, k)) == 1 and not is_wide:
        epilogue = hopper.Epilogue(hopper.SUM, Output(out), n, side=add)
        hopper.launch(p, factors, True, hopper.NO_ADAPTER, epilogue)
    elif parts == 1 and add in (None, out):
        hopper.launch_wide(p, factors, out, accumulate=add is not None)
    else:
        partial = p.empty(parts, m, n, dtype=FLOAT32)
        hopper.launch_wide(p, factors, partial, accumulate=False)
        arguments |= {"partial": partial, "count": out.size, "parts": parts}
        blocks = ceil_div(out.size, RUN * THREADS)
        p.launch(p.variant("sum_parts"), "sum_parts", blocks, THREADS, **arguments)
    return out


def _parts(p: Program, m: int, n: int, k: int) -> int:
    """The parts into which to split the sum, so that a matmul with few tiles fills the GPU."""
    tiles, clusters = hopper.tile_count(m, n), p.runtime.processors // hopper.CLUSTER

    def cost(parts: int) -> float:
        waves = ceil_div(tiles * parts, clusters)
        summing = LAUNCH_COST + (parts + 1) * m * n * FLOAT32.itemsize / STEP_BYTES
        return waves * (ceil_div(k // BLOCK, parts) + TILE_COST) + (parts > 1) * summing

    return min(range(1, min(k // BLOCK, MOST_PARTS) + 1), key=cost)
