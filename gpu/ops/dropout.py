"""Dropout with a counter-based mask. It is its own backward."""

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.launches import Argument
from gradgate.gpu.ops.contract import expect_aligned
from gradgate.gpu.tensor import Tensor, ceil_div, expect_shape
from gradgate.oracle.spec.dropout import CHANNELS, LEVELS

THREADS = 256


@op
def dropout(
    p: Program, x: Tensor, keys: Tensor, threshold: int, stream: int, add: Tensor | None = None
) -> Tensor:
    """x (rows,C), keys (rows) -> x with the dropped channels at 0 and the rest scaled (+ add)."""
    rows, C = x.shape
    if not 0 <= threshold < LEVELS:
        raise ValueError(f"Expected a threshold from 0 to {LEVELS - 1}, not {threshold}.")
    expect_shape((rows,), keys)
    expect_shape(x.shape, add)
    if not C % CHANNELS:
        expect_aligned(x, add)
    out, blocks = p.empty(rows, C), ceil_div(rows * ceil_div(C, CHANNELS), THREADS)
    arguments: dict[str, Argument] = {"x": x, "add": add, "keys": keys, "out": out}
    arguments |= {"threshold": threshold, "stream": stream, "rows": rows, "C": C}
    p.launch(p.variant("dropout"), "dropout", blocks, THREADS, **arguments)
    return out
