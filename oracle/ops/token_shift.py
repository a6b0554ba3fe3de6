"""Token shift: each token is blended with the one before it in its document."""

import numpy as np

from gradgate.oracle.ops.shapes import sum_like
from gradgate.oracle.spec.arrays import Array


def token_shift_forward(
    x: Array, mix: Array, positions: Array, before: Array | None = None
) -> Array:
    """x (B,T,C), mix (...,1,1,C), positions (B,T) -> y (...,B,T,C). `before` precedes x."""
    return x + (_previous(x, positions, before) - x) * mix


def token_shift_backward(dy: Array, x: Array, mix: Array, positions: Array) -> tuple[Array, Array]:
    """-> dx, dmix."""
    dprevious = dy * mix * (positions > 0)[..., None]
    dx = dy * (1 - mix)
    dx[:, :-1] += dprevious[:, 1:]
    return dx, sum_like(dy * (_previous(x, positions) - x), mix)


def _previous(x: Array, positions: Array, before: Array | None = None) -> Array:
    """The token before, or zero where a document starts."""
    earlier = np.concatenate([x[:, -1:] if before is None else before, x[:, :-1]], axis=1)
    return np.where((positions > 0)[..., None], earlier, 0)
