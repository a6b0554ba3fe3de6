"""The types that exported tensors may have, and rounding to them."""

import numpy as np
from ml_dtypes import bfloat16

from gradgate.formats.huggingface.hub import CONFIG
from gradgate.formats.huggingface.tokenizer_config import model_file_fields
from gradgate.formats.weights import is_finite
from gradgate.models import Source
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.families.wrappers import TEXT_CONFIG

FLOATS = {
    "bfloat16": np.dtype(bfloat16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}


def rounded(tensor: Array, dtype: str, name: str) -> Array:
    """Round to nearest, into a contiguous array. What the type cannot hold is an error."""
    with np.errstate(all="ignore"):
        result = np.ascontiguousarray(tensor, FLOATS[dtype])
    if not is_finite(result):
        raise too_large(tensor, dtype, name)
    return result


def too_large(tensor: Array, dtype: str, name: str) -> GradgateError:
    if not is_finite(np.ascontiguousarray(tensor)):
        return GradgateError(f"{name} holds NaN or infinity; the model has diverged.")
    return GradgateError(
        f"{name} reaches {float(np.abs(tensor).max()):.3g}, which {dtype} cannot hold; give "
        "--dtype bfloat16 or float32."
    )


def base_dtype(source: Source) -> str:
    """The default of --dtype. A checkpoint is float32, but its config.json has the base's type."""
    fields = model_file_fields(source.model_files, CONFIG)
    levels = fields, fields.inner(TEXT_CONFIG)
    stated = (level.get(key, str) for level in levels for key in ("dtype", "torch_dtype"))
    known: str = source.dtype or next(filter(None, stated), source.config.export_dtype)
    return known if known in FLOATS else "float32"
