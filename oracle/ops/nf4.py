"""NF4 quantisation and back. All arithmetic is float32, so the results are defined to the bit.

There is no backward: a quantised matrix is frozen.
"""

import math

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.nf4 import BLOCK, NEST, NESTED_VALUES, NF4_VALUES, NestedScales, Nf4


def quantize(weight: Array, double: bool = False) -> Nf4:
    """Quantise a matrix, and with `double` its scales too, which changes no 4-bit code."""
    codes, absmax = _encode(weight, NF4_VALUES, BLOCK)
    packed = (codes[0::2] << 4 | codes[1::2])[: math.ceil(weight.size / 2)]
    return Nf4(weight.shape, packed, nest(absmax) if double else absmax)


def dequantize(stored: Nf4) -> Array:
    """-> float32, in the matrix's shape."""
    absmax = unnest(stored.scales) if isinstance(stored.scales, NestedScales) else stored.scales
    codes = np.stack([stored.packed >> 4, stored.packed & 15], axis=-1).ravel()
    size = math.prod(stored.shape)
    return _decode(codes[:size], absmax, NF4_VALUES, BLOCK).reshape(stored.shape)


def nest(absmax: Array) -> NestedScales:
    """Quantise the scales to 8 bits. They are all positive, so their mean is taken off first."""
    offset = np.float32(absmax.mean(dtype=np.float64))
    codes, absmax2 = _encode(absmax - offset, NESTED_VALUES, NEST)
    return NestedScales(codes[: absmax.size], absmax2, float(offset), NESTED_VALUES)


def unnest(nested: NestedScales) -> Array:
    return _decode(nested.codes, nested.absmax, nested.values, NEST) + np.float32(nested.offset)


def _encode(x: Array, values: Array, block: int) -> tuple[Array, Array]:
    """-> codes, each block's largest magnitude. Zeros fill up the last block.

    A code names the value nearest to x / absmax, the lower one at a midpoint.
    """
    blocks = np.pad(x.astype(np.float32).ravel(), (0, -x.size % block)).reshape(-1, block)
    absmax = np.abs(blocks).max(axis=1)
    scaled = blocks / np.where(absmax == 0, 1, absmax)[:, None]
    midpoints = (values[:-1] + values[1:]) / 2
    return np.searchsorted(midpoints, scaled.ravel()).astype(np.uint8), absmax


def _decode(codes: Array, absmax: Array, values: Array, block: int) -> Array:
    return values[codes] * absmax.repeat(block)[: codes.size]
