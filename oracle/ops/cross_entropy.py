"""Cross-entropy with ignored targets, and RWKV's L2Wrap."""

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import IGNORED


def cross_entropy_forward(logits: Array, targets: Array) -> Array:
    """logits (..., V), targets (...) -> each position's loss (...), 0 where it is ignored."""
    shifted, trained = _below_largest(logits), targets != IGNORED
    wanted = np.take_along_axis(shifted, np.where(trained, targets, 0)[..., None], axis=-1)
    return np.where(trained, np.log(np.exp(shifted).sum(axis=-1)) - wanted[..., 0], 0)


def cross_entropy_backward(dlosses: Array | float, logits: Array, targets: Array) -> Array:
    """dlosses (...), or one weight for all positions -> dlogits."""
    weight = np.where(targets == IGNORED, 0, dlosses).astype(logits.dtype)
    p = np.exp(_below_largest(logits))
    p /= p.sum(axis=-1, keepdims=True)
    return weight[..., None] * (p - _is_target(logits, targets))


def l2wrap_backward(weight: float, logits: Array) -> Array:
    """The gradient of weight/2 · (largest logit)² at every position, ignored ones too.

    L2Wrap keeps logits from drifting. It has no forward: the reported loss leaves it out.
    """
    return weight * logits * _is_target(logits, logits.argmax(axis=-1))


def _below_largest(logits: Array) -> Array:
    """Logits with the same softmax, whose exponentials cannot overflow."""
    return logits - logits.max(axis=-1, keepdims=True)


def _is_target(logits: Array, targets: Array) -> Array:
    return targets[..., None] == np.arange(logits.shape[-1])
