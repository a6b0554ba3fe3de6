"""Muon: momentum, orthogonalised by Newton-Schulz iterations."""

import math

import numpy as np

from gradgate.oracle.ops.hooks import replaceable
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.optimizers import Muon


@replaceable
def orthogonalize(x: Array) -> Array:
    """Keep a matrix's singular vectors, and bring its singular values near 1 unless they are tiny.

    Each iteration turns a singular value s into a s + b s³ + c s⁵.
    """
    if x.shape[0] > x.shape[1]:
        return orthogonalize(x.T).T
    a, b, c = Muon.coefficients
    x = x / max(float(np.linalg.norm(x)), Muon.least_norm)
    for _ in range(Muon.iterations):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def nesterov(grad: Array, m: Array) -> tuple[Array, Array]:
    """The new moving average of the gradient, and the direction that looks one step further."""
    m = Muon.momentum * m + (1 - Muon.momentum) * grad
    return m, Muon.momentum * m + (1 - Muon.momentum) * grad


def descend(weight: Array, step: Array, muon: Muon, lr_scale: float, decays: bool) -> Array:
    lr = muon.lr * lr_scale
    return weight * (1 - lr * muon.weight_decay * decays) - lr * step


def muon_update(
    weight: Array, grad: Array, m: Array, muon: Muon, lr_scale: float = 1.0, decays: bool = True
) -> tuple[Array, Array]:
    """One matrix's update, with the clipped gradient -> new weight, m."""
    m, direction = nesterov(grad, m)
    # An orthogonal matrix has a root mean square of 1 / √(its longer side).
    step = Muon.rms * math.sqrt(max(weight.shape)) * orthogonalize(direction)
    return descend(weight, step, muon, lr_scale, decays), m
