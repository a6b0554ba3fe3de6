"""The matmul of two matrices in FP8: exactly, or with Hopper's short sums."""

import numpy as np

from gradgate.oracle.ops.fp8 import VALUES, dequantize
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.fp8 import BLOCK, Fp8
from gradgate.parity.spec.rounding import Rounding, exact

TERMS = 32  # that an instruction adds to its sum at once
FRACTION_BITS = 13  # that it keeps of each, and of the sum, below the largest one's exponent
MOST_PRODUCTS = 1 << 18  # held at a time

_EXPONENT = np.uint32(0x7F800000)


def fp8_product(a: Fp8, b: Fp8, rounding: Rounding | None = exact) -> Array:
    """a bᵀ. With any `rounding`, each block's sum is truncated as the tensor cores do."""
    if rounding in (None, exact):
        return dequantize(a) @ dequantize(b).T
    out = np.zeros((len(a.codes), len(b.codes)), a.scales.dtype)
    height = max(MOST_PRODUCTS // (TERMS * len(b.codes)), 1)
    for block, (a_scales, b_scales) in enumerate(zip(a.scales, b.scales, strict=True)):
        left, right = (VALUES[x.codes[:, block * BLOCK :][:, :BLOCK].T] for x in (a, b))
        for top in range(0, len(out), height):
            rows = slice(top, top + height)
            out[rows] += _truncated_sum(left[:, rows], right) * np.outer(a_scales[rows], b_scales)
    return out


def _truncated_sum(left: Array, right: Array) -> Array:
    """left (k,m), right (k,n) -> (m,n). Each term is truncated on the largest one's grid."""
    total = np.zeros((left.shape[1], right.shape[1]), np.float32)
    for first in range(0, len(left), TERMS):
        x, y = left[first : first + TERMS, :, None], right[first : first + TERMS, None]
        unit = _unit(np.maximum((_power(x) * _power(y)).max(axis=0), _power(total)))
        total = (np.trunc(x * y / unit).sum(axis=0) + np.trunc(total / unit)) * unit
        total -= np.fmod(total, _unit(_power(total)))
    return total


def _power(x: Array) -> Array:
    """The power of two at or below each magnitude."""
    return (x.view(np.uint32) & _EXPONENT).view(np.float32)


def _unit(power: Array) -> Array:
    return np.maximum(power * np.float32(2.0**-FRACTION_BITS), np.float32(2.0**-40))
