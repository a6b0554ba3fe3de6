"""Multiplication by a constant, added to the residual stream if there is one."""

from gradgate.oracle.ops.hooks import replaceable
from gradgate.oracle.spec.arrays import Array


@replaceable
def scale_forward(x: Array, factor: float, add: Array | None = None) -> Array:
    return factor * x if add is None else add + factor * x


def scale_backward(dy: Array, factor: float) -> Array:
    """-> dx. The gradient of `add` is dy itself."""
    return factor * dy
