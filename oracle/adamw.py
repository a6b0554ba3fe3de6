"""Global-norm clipping and AdamW."""

import math
from collections.abc import Iterable

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import AdamW


def global_norm(grads: Iterable[Array]) -> float:
    """The length of all gradients taken as one vector."""
    return math.sqrt(sum(float(np.square(grad, dtype=np.float64).sum()) for grad in grads))


def clip_factor(norm: float, max_norm: float) -> float:
    """What every gradient is multiplied by."""
    return min(1.0, max_norm / (norm + 1e-6))


def adamw_update(
    weight: Array,
    grad: Array,
    m: Array,
    v: Array,
    update: int,
    adamw: AdamW,
    lr_scale: Array | float = 1.0,
    decays: Array | bool = True,
) -> tuple[Array, Array, Array]:
    """The `update`-th update (from 1), with the clipped gradient -> new weight, m, v."""
    m = adamw.beta1 * m + (1 - adamw.beta1) * grad
    v = adamw.beta2 * v + (1 - adamw.beta2) * grad * grad
    # Both averages began at zero, which the early ones still lean towards.
    mean = m / (1 - adamw.beta1**update)
    spread = np.sqrt(v / (1 - adamw.beta2**update))
    lr = adamw.lr * lr_scale
    return weight * (1 - lr * adamw.weight_decay * decays) - lr * mean / (spread + adamw.eps), m, v
