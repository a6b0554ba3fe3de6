"""Puts an array on the device as a view that is not contiguous."""

from typing import Any

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.parity.check.frameworks import Framework
from gradgate.parity.check.op import is_real

SLICED, TRANSPOSED = "sliced inputs", "transposed inputs"
LAYOUTS = SLICED, TRANSPOSED

GAP = 64  # elements between sliced rows, which so stay as aligned as contiguous ones


def lay_out(x: Array, layout: str, framework: Framework) -> Any:
    """Upload `x` in one of LAYOUTS, or else contiguously. Any gaps hold NaN.

    Sliced rows are the start of wider ones, as q is of a fused qkv. A transposed array has its
    axes in reverse order in memory, or if it has only one, a stride of 2.
    """
    if layout not in LAYOUTS or not x.ndim:
        return framework.upload(x)
    if layout == TRANSPOSED and x.ndim > 1:
        return framework.transpose(framework.upload(x.T))
    width = x.shape[-1]
    room, used = (width + GAP, slice(width)) if layout == SLICED else (2 * width, np.s_[::2])
    wide = np.full((*x.shape[:-1], room), np.nan if is_real(x) else 0, x.dtype)
    wide[..., used] = x
    return framework.upload(wide)[..., used]
