"""Global-norm clipping and AdamW, over flat buffers (segments, SEGMENT)."""

from typing import NamedTuple

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.contract import expect_aligned
from gradgate.gpu.ops.reduce_partials import add_up
from gradgate.gpu.tensor import FLOAT32, Tensor, ceil_div, expect_shape
from gradgate.oracle.spec.config import AdamW

SEGMENT = 64
THREADS = 256
MEASURING_BLOCKS = 1024


class Optimised(NamedTuple):
    """What an update changes. `rounded`, the bfloat16 copy, is None in `strict`."""

    weight: Tensor
    m: Tensor
    v: Tensor
    rounded: Tensor | None


def settings_of(adamw: AdamW, trained: int) -> list[float]:
    """The float64 `settings`, in adamw.cu's order."""
    return [
        adamw.lr,
        adamw.beta1,
        adamw.beta2,
        adamw.eps,
        adamw.weight_decay,
        adamw.max_grad_norm,
        trained,
    ]


@op
def adamw_measure(p: Program, grad: Tensor, out: Tensor | None = None) -> Tensor:
    """-> (1,), the sum of the squares. Those of several ranks' shards add up."""
    expect_shape((grad.shape[0], SEGMENT), grad)
    expect_aligned(grad)
    blocks = min(MEASURING_BLOCKS, ceil_div(grad.size, 16 * THREADS))
    squares, out = p.empty(blocks, 1, dtype=FLOAT32), out or p.empty(1, dtype=FLOAT32)
    kernels = p.variant("adamw")
    p.launch(kernels, "adamw_measure", blocks, THREADS, grad=grad, squares=squares, count=grad.size)
    add_up(p, squares, out, accumulate=False)
    return out


@op
def adamw_decide(
    p: Program, squares: Tensor, loss: Tensor, settings: Tensor, updates: Tensor, verdict: Tensor
) -> Tensor:
    """Writes `verdict` (the norm, and 1 to go ahead) and counts the update.

    Returns the factors for clipping and for the two bias corrections.
    """
    expect_shape((1,), squares, loss)
    expect_shape((2,), verdict)
    factors = p.empty(3, dtype=FLOAT32)
    p.launch(
        p.variant("adamw"),
        "adamw_decide",
        1,
        32,
        squares=squares,
        loss=loss,
        settings=settings,
        updates=updates,
        verdict=verdict,
        factors=factors,
    )
    return factors


@op
def adamw_update(
    p: Program,
    state: Optimised,
    grad: Tensor,
    groups: Tensor,
    settings: Tensor,
    updates: Tensor,
    verdict: Tensor,
    factors: Tensor,
) -> None:
    """groups (segments,2): the rate's multiplier, and 1 for decay. `factors` fit `updates`."""
    expect_shape((groups.shape[0], SEGMENT), grad, *state)
    expect_shape((grad.shape[0], 2), groups)
    expect_aligned(grad, groups, *state)
    if (state.rounded is None) != (p.precision == "strict"):
        raise ValueError("Give a rounded copy of the weights in fast, and only there.")
    p.launch(
        p.variant("adamw"),
        "adamw_update",
        ceil_div(grad.size, 4 * THREADS),
        THREADS,
        grad=grad,
        groups=groups,
        settings=settings,
        verdict=verdict,
        factors=factors,
        count=grad.size,
        **state._asdict(),
    )
