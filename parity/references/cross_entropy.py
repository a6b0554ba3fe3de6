"""The reference for cross-entropy with L2Wrap."""

import numpy as np

from gradgate.oracle.ops.cross_entropy import (
    cross_entropy_backward,
    cross_entropy_forward,
    l2wrap_backward,
)
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.references.registry import Expected, reference


@reference({"targets": "S", "weights": "_", "*": "S _"})
def cross_entropy(logits: Array, targets: Array, weights: Array, V: int) -> Expected:
    (per_target, l2wrap), real = weights, logits[:, :V]
    dlogits = cross_entropy_backward(per_target, real, targets) + l2wrap_backward(l2wrap, real)
    return {
        "out": per_target * cross_entropy_forward(real, targets)[:, None],
        "logits": np.pad(dlogits, ((0, 0), (0, logits.shape[1] - V))),
    }
