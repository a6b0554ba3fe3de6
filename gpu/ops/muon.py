"""Muon's elementwise work, on runs of a matrix's elements and on stacks of matrices (K,R,C)."""

from gradgate.gpu.graph.program import Program, op
from gradgate.gpu.ops.reduce_partials import sum_partials
from gradgate.gpu.tensor import FLOAT32, Tensor, ceil_div, expect_shape
from gradgate.oracle.spec.optimizers import Muon

THREADS = 256
MOST_SHARES = 512  # of a matrix that is measured


@op
def muon_momentum(
    p: Program,
    m: Tensor,
    grad: Tensor,
    direction: Tensor,
    settings: Tensor,
    verdict: Tensor,
    factors: Tensor,
) -> None:
    """Updates m with the clipped gradient, and writes Nesterov's `direction`. All are flat."""
    expect_shape((m.size,), m, grad, direction)
    p.launch(
        p.variant("muon"),
        "muon_momentum",
        ceil_div(m.size, 4 * THREADS),
        THREADS,
        grad=grad,
        verdict=verdict,
        factors=factors,
        m=m,
        direction=direction,
        rate=1 - Muon.momentum,
        count=m.size,
    )


@op
def muon_measure(p: Program, x: Tensor) -> Tensor:
    """Returns each matrix's sum of squares (K,)."""
    K, R, C = x.shape
    shares = min(MOST_SHARES, ceil_div(R * C, 32 * THREADS))
    squares, out = p.empty(shares, K, dtype=FLOAT32), p.empty(K, dtype=FLOAT32)
    sizes = {"size": R * C, "shares": shares}
    p.launch(p.variant("muon"), "muon_measure", K * shares, THREADS, x=x, squares=squares, **sizes)
    sum_partials(p, squares, out, accumulate=False)
    return out


@op
def muon_normalize(p: Program, x: Tensor, squares: Tensor, norm: float, out: Tensor) -> None:
    """Scales each matrix to this Frobenius norm. One that is all but zero stays so."""
    K, R, C = x.shape
    expect_shape(x.shape, out)
    expect_shape((K,), squares)
    shares = ceil_div(R * C, 8 * THREADS)
    p.launch(
        p.variant("muon"),
        "muon_normalize",
        K * shares,
        THREADS,
        x=x,
        squares=squares,
        out=out,
        norm=norm,
        least_norm=Muon.least_norm,
        size=R * C,
        shares=shares,
    )


@op
def muon_shift(p: Program, gram: Tensor, shift: float) -> None:
    """Adds `shift` to the diagonal of each square matrix, in place."""
    K, side, _ = gram.shape
    expect_shape((K, side, side), gram)
    blocks, sizes = ceil_div(K * side, THREADS), {"rows": K * side, "side": side}
    p.launch(p.variant("muon"), "muon_shift", blocks, THREADS, gram=gram, shift=shift, **sizes)


@op
def muon_update(
    p: Program,
    weight: Tensor,
    rounded: Tensor | None,
    orthogonal: Tensor,
    scale: float,
    lr_scale: float,
    decays: bool,
    settings: Tensor,
    verdict: Tensor,
) -> None:
    """Steps against `scale` times `orthogonal`. `rounded` is the bfloat16 copy. All are flat."""
    expect_shape((weight.size,), weight, rounded, orthogonal)
    if (rounded is None) != (p.real == FLOAT32):
        raise ValueError("Give a rounded copy of the weights where they are bfloat16, and only so.")
    p.launch(
        p.variant("muon"),
        "muon_update",
        ceil_div(weight.size, 4 * THREADS),
        THREADS,
        orthogonal=orthogonal,
        settings=settings,
        verdict=verdict,
        weight=weight,
        rounded=rounded,
        scale=scale,
        lr_scale=lr_scale,
        decays=int(decays),
        count=weight.size,
    )
