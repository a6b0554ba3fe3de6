"""Ops that round intermediates, restated in NumPy with a `rounding` at each such point.

Their distance from the oracle is what rounding alone costs, and it sets the kernels' bounds.
Without rounding they equal the oracle, and the tests hold them to that.
"""

import numpy as np

from gradgate.oracle.rounding import Rounding
from gradgate.oracle.spec.arrays import Array


def shifted_rounding(bits: int, shift: float) -> Rounding:
    """To `bits` significant bits, with no overflow or underflow.

    The grid is moved by `shift`, from 0 to 1, which redraws every error.
    """

    def rounded(x: Array) -> Array:
        fraction, exponent = np.frexp(x.astype(np.float64) * 2**shift)
        nearest = np.ldexp(np.round(np.ldexp(fraction, bits)), exponent - bits) / 2**shift
        return nearest.astype(x.dtype)

    return rounded
