"""Muon's Newton-Schulz iterations, as batched matmuls on a stack of matrices of one shape.

An iteration is X <- (a + b A + c A²) X with A = X Xᵀ. It runs on Y = GAIN X, for which A²'s
coefficient is 1, and with the square completed:

    Y <- ((Y Yᵀ + INNER)² + OUTER) Y

So between three plain matmuls, only two diagonals change.
"""

import math

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.matmul import matmul
from gradgate.gpu.ops.muon import muon_measure, muon_normalize, muon_shift
from gradgate.gpu.tensor import Tensor
from gradgate.oracle.spec.optimizers import Muon

_A, _B, _C = Muon.coefficients
GAIN = _C**0.25
INNER = _B / (2 * math.sqrt(_C))
OUTER = _A - INNER**2


def start(p: Program, x: Tensor, out: Tensor) -> None:
    """Write the first Y for each matrix of x."""
    muon_normalize(p, x, muon_measure(p, x), GAIN, out)


def iterate(p: Program, y: Tensor, spare: Tensor) -> Tensor:
    """Return the last Y, which is in one of the two stacks. Tall matrices are taken transposed."""
    K, R, C = y.shape
    is_tall, side = R > C, min(R, C)
    gram, factor = p.empty(K, side, side), p.empty(K, side, side)
    for _ in range(Muon.iterations):
        matmul(p, y, y, transpose_a=is_tall, transpose_b=not is_tall, out=gram)
        muon_shift(p, gram, INNER)
        matmul(p, gram, gram, transpose_b=True, out=factor)  # it is symmetric
        muon_shift(p, factor, OUTER)
        y, spare = matmul(p, *((y, factor) if is_tall else (factor, y)), out=spare), y
    return y
