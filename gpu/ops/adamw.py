"""Global-norm clipping and AdamW, over flat buffers (segments, SEGMENT)."""

from typing import NamedTuple

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.contract import expect_aligned
from gradgate.gpu.ops.reduce_partials import sum_partials
from gradgate.gpu.tensor import FLOAT32, Tensor, ceil_div, expect_shape
from gradgate.oracle.spec.optimizers import AdamW

SEGMENT = 64
THREADS = 256
MEASURING_BLOCKS = 1024


class AdamWState(NamedTuple):
    """The buffers that an update writes. `rounded`, the bfloat16 weights, is None in `strict`."""

    weight: Tensor
    m: Tensor
    v: Tensor
    rounded: Tensor | None


def settings_of(adamw: AdamW, trained: int) -> list[float]:
    """Lists the values of the float64 tensor `settings`, in adamw.cu's order."""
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
    """Returns the gradient's sum of squares (1,). The sums of several ranks' shards add up."""
    expect_shape((grad.shape[0], SEGMENT), grad)
    expect_aligned(grad)
    blocks = min(MEASURING_BLOCKS, ceil_div(grad.size, 16 * THREADS))
    squares, out = p.empty(blocks, 1, dtype=FLOAT32), out or p.empty(1, dtype=FLOAT32)
    kernels = p.variant("adamw")
    p.launch(kernels, "adamw_measure", blocks, THREADS, grad=grad, squares=squares, count=grad.size)
    sum_partials(p, squares, out, accumulate=False)
    return out


@op
def adamw_decide(
    p: Program, squares: Tensor, loss: Tensor, settings: Tensor, updates: Tensor, verdict: Tensor
) -> Tensor:
    """Writes `verdict` (the gradient's norm, and 1 unless the step is skipped) and counts it.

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
    state: AdamWState,
    grad: Tensor,
    groups: Tensor,
    settings: Tensor,
    updates: Tensor,
    verdict: Tensor,
    factors: Tensor,
) -> None:
    """Updates `state`. groups (segments,2) has the rate's multiplier, and 1 for weight decay."""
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
