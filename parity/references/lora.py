"""The reference for the half of LoRA's backward that reads dy."""

import numpy as np

from gradgate.oracle.ops.linear import linear_backward
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.references.registry import Expected, added, reference

WIDENED_ROWS = 128  # of dy, to float64 at a time


# Never sampled, since dy is summed along both its axes.
@reference({}, as_stored=True)
def lora_backward(
    dy: Array, narrow: Array, b: Array, widths: list[int], scale: float, db: Array, accumulate: bool
) -> Expected:
    edges, dnarrow, change = np.cumsum(widths)[:-1], np.empty(narrow.shape), np.zeros(b.shape)
    bs = np.split(b.astype(np.float64), edges)
    for first in range(0, len(dy), WIDENED_ROWS):
        rows = slice(first, first + WIDENED_ROWS)
        dys = np.hsplit(dy[rows].astype(np.float64), edges)
        narrows = np.hsplit(narrow[rows].astype(np.float64), len(widths))
        dnarrows, dbs = zip(*map(linear_backward, dys, narrows, bs), strict=True)
        dnarrow[rows] = scale * np.hstack(dnarrows)
        change += scale * np.vstack(dbs)
    return {"out": dnarrow, "db": added(db, change, accumulate)}
