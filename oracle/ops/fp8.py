"""FP8 quantisation: each block is scaled so that its largest magnitude is E4M3's, and rounded."""

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.fp8 import BLOCK, E4M3, LARGEST, LEAST_AMAX, Fp8

VALUES = np.arange(256, dtype=np.uint8).view(E4M3).astype(np.float32)  # of each code


def quantize(x: Array, tiled: bool = False) -> Fp8:
    """x (rows, columns), computed in float32. If `tiled`, each BLOCK rows share their scales."""
    rows, columns = x.shape
    blocks = np.pad(x.astype(np.float32), ((0, 0), (0, -columns % BLOCK))).reshape(rows, -1, BLOCK)
    amax = np.abs(blocks).max(axis=-1, initial=LEAST_AMAX)
    if tiled:
        amax = np.maximum.reduceat(amax, range(0, rows, BLOCK)).repeat(BLOCK, axis=0)[:rows]
    codes = (blocks * (LARGEST / amax[..., None])).astype(E4M3)
    return Fp8(codes.view(np.uint8).reshape(rows, -1), (amax * np.float32(1 / LARGEST)).T)


def transpose(x: Fp8) -> Fp8:
    """The tiled transpose, with a row for each padded column. A tiled matrix keeps its codes.

    Otherwise a tile takes its largest scale, and the other rows' codes are rounded again.
    """
    rows = len(x.codes)
    largest = np.maximum.reduceat(x.scales, range(0, rows, BLOCK), axis=1)
    shrunk = dequantize(Fp8(x.codes, x.scales / largest.repeat(BLOCK, axis=1)[:, :rows]))
    codes = np.pad(shrunk.T, ((0, 0), (0, -rows % BLOCK))).astype(E4M3)
    return Fp8(codes.view(np.uint8), largest.T.repeat(BLOCK, axis=1))


def dequantize(x: Fp8) -> Array:
    """-> (rows, blocks · BLOCK), in the type of the scales."""
    values: Array = VALUES[x.codes] * x.scales.T.repeat(BLOCK, axis=-1)
    return values
