"""Clipping by the global norm of all gradients."""

import math
from collections.abc import Iterable

import numpy as np

from gradgate.oracle.spec.arrays import Array


def global_norm(grads: Iterable[Array]) -> float:
    """The L2 norm of all gradients taken as one vector."""
    return math.sqrt(sum(float(np.square(grad, dtype=np.float64).sum()) for grad in grads))


def clip_factor(norm: float, max_norm: float) -> float:
    """The factor for every gradient that brings the global norm down to `max_norm`."""
    return min(1.0, max_norm / (norm + 1e-6))
