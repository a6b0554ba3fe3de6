"""The dtypes that a kernel can be checked in."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from gradgate.gpu.tensor import BFLOAT16
from gradgate.oracle.spec.errors import check_choice
from gradgate.parity.spec.rounding import Rounding, shifted_rounding

Dtype = np.dtype[Any]

DTYPES: dict[str, Dtype] = {
    "float64": np.dtype(np.float64),
    "float32": np.dtype(np.float32),
    "bfloat16": np.dtype(BFLOAT16),
    "float16": np.dtype(np.float16),
}


def dtype_of(given: Any) -> Dtype:
    """Return the NumPy dtype for a name or for any framework's own dtype."""
    name = str(given).removeprefix("torch.")
    if given is not None and not isinstance(given, str):
        with suppress(TypeError, ValueError):
            name = np.dtype(given).name
    check_choice("dtype", name, tuple(DTYPES))
    return DTYPES[name]


def is_half(dtype: Dtype) -> bool:
    return dtype.itemsize == 2


def roundoff(dtype: Dtype) -> float:
    """Return the largest relative error of one rounding."""
    return float(np.spacing(dtype.type(1))) / 2


def smallest_normal(dtype: Dtype) -> float:
    return float(np.finfo(np.float32 if dtype == BFLOAT16 else dtype).smallest_normal)


def huge(dtype: Dtype) -> float:
    """Return a factor by which two tensors may both grow or shrink within the dtype's range."""
    return 8 if dtype == np.float16 else 2**20


def shifted_grids(dtype: Dtype, draws: int) -> Iterator[Rounding]:
    """Yield roundings to the dtype's precision on different grids, so that their errors differ.

    They never overflow or underflow: a kernel can avoid both by scaling.
    """
    bits = -int(np.log2(roundoff(dtype)))
    return (shifted_rounding(bits, draw / draws) for draw in range(draws))
