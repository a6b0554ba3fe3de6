"""References for windows of matrices."""

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.parity.references.registry import Expected, added, reference


@reference({})
def pad(part: Array, out: Array, top: int, left: int, scale: float) -> Expected:
    below, right = np.subtract(out.shape, part.shape) - (top, left)
    return {"out": np.pad(scale * part, ((top, below), (left, right)))}


@reference({})
def crop(whole: Array, out: Array, top: int, left: int, scale: float, accumulate: bool) -> Expected:
    height, width = out.shape
    return {"out": added(out, scale * whole[top:, left:][:height, :width], accumulate)}
