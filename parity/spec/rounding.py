"""Rounding to any number of bits, for references that round where their kernels do."""

import numpy as np

from gradgate.oracle.rounding import Rounding
from gradgate.oracle.spec.arrays import Array


def shifted_rounding(bits: int, shift: float) -> Rounding:
    """Rounds to `bits` significant bits, with no overflow or underflow.

    The grid is moved by `shift`, from 0 to 1, which redraws every error.
    """

    def rounded(x: Array) -> Array:
        fraction, exponent = np.frexp(x.astype(np.float64) * 2**shift)
        nearest = np.ldexp(np.round(np.ldexp(fraction, bits)), exponent - bits) / 2**shift
        return nearest.astype(x.dtype)

    return rounded
