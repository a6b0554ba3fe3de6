"""AdamW: Adam with decoupled weight decay."""

from collections.abc import Sequence

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.optimizers import AdamW


def adamw_update(
    weight: Array,
    grad: Array,
    moments: Sequence[Array],
    update: int,
    adamw: AdamW,
    lr_scale: Array | float = 1.0,
    decays: Array | bool = True,
) -> tuple[Array, Array, Array]:
    """The `update`-th update (from 1), with the clipped gradient -> new weight, m, v."""
    m, v = moments
    m = adamw.beta1 * m + (1 - adamw.beta1) * grad
    v = adamw.beta2 * v + (1 - adamw.beta2) * grad * grad
    # Bias correction, as both averages began at zero.
    mean = m / (1 - adamw.beta1**update)
    spread = np.sqrt(v / (1 - adamw.beta2**update))
    lr = adamw.lr * lr_scale
    return weight * (1 - lr * adamw.weight_decay * decays) - lr * mean / (spread + adamw.eps), m, v
