"""The reference for a product with a 4-bit matrix."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradgate.oracle.ops import nf4
from gradgate.oracle.rounding import Rounding, exact
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.nf4 import Nf4
from gradgate.parity.references.registry import Axes, Expected, added, reference

DECODED_ROWS = 128  # of the matrix, at a time


def _nf4_axes(arguments: Mapping[str, Any]) -> Axes:
    weights, out = ("S _", "S S") if arguments["transpose_b"] else ("_ _", "S _")
    return {"a": "S _", "packed": weights, "scales": weights, "*": out}


@reference(_nf4_axes)
def nf4_matmul(
    a: Array,
    packed: Array,
    scales: Array,
    transpose_b: bool,
    add: Array | None,
    rounding: Rounding = exact,
) -> Expected:
    """The decoded weights are rounded."""
    out = np.zeros((len(a), len(packed) if transpose_b else 2 * packed.shape[1]), a.dtype)
    scales = scales.reshape(len(packed), -1)
    for first in range(0, len(packed), DECODED_ROWS):
        rows = slice(first, first + DECODED_ROWS)
        shape = len(packed[rows]), 2 * packed.shape[1]
        b = rounding(nf4.dequantize(Nf4(shape, packed[rows].ravel(), scales[rows].ravel())))
        if transpose_b:
            out[:, rows] = a @ b.T
        else:
            out += a[:, rows] @ b
    return {"out": added(add, out)}
