"""How a matrix is stored in FP8: E4M3 codes, with a float32 scale for each block of them."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from gradgate.oracle.spec.arrays import Array

E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
LARGEST = 448  # of E4M3's values
BLOCK = 128  # neighbours in a row that share a scale. A tile is as many rows of one block each.
LEAST_AMAX = 2.0**-100  # a block with less is scaled as if it had this much, so no factor overflows


class Fp8(NamedTuple):
    """codes (rows, blocks · BLOCK) as bytes, padded with zeros, and scales (blocks, rows)."""

    codes: Array
    scales: Array
