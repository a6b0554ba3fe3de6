"""A model's dense weights with its adapter folded in, computed when each is asked for."""

from dataclasses import replace

import numpy as np
from ml_dtypes import bfloat16

from gradgate.formats.hub import CONFIG
from gradgate.formats.json_file import Fields
from gradgate.formats.weights import is_finite
from gradgate.sources import Source
from oracle.ops.nf4 import dequantize, quantize
from oracle.spec.arrays import Array
from oracle.spec.config import RwkvConfig
from oracle.spec.errors import GradgateError
from oracle.spec.nf4 import Nf4
from oracle.spec.parameters import parameter_table
from oracle.spec.tuning import adapter_names

FLOATS = {
    "bfloat16": np.dtype(bfloat16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}


class Merged:
    """`shapes` names the tensors of the same model without an adapter."""

    def __init__(self, source: Source) -> None:
        self._config, self._weights = source.config, source.weights
        self._table = parameter_table(source.config)
        plain = parameter_table(replace(source.config, lora=None))
        self.shapes = {name: parameter.shape for name, parameter in plain.items()}

    def __getitem__(self, name: str) -> Array:
        """In its stored type if nothing changes it, else in at least float32."""
        config, weight = self._config, self._weights[name]
        if self._table[name].quantized and not isinstance(weight, Nf4):
            weight = quantize(weight, double=config.quantize == "nf4-double")
        if isinstance(weight, Nf4):
            weight = dequantize(weight)
        a, b = adapter_names(name.removesuffix(".weight"))
        if config.lora and a in self._table:
            with np.errstate(all="ignore"):  # `rounded` says so if anything overflowed
                update = np.asarray(self._weights[b]) @ np.asarray(self._weights[a])
                update *= config.lora.scale
                update += weight
            return update
        return weight


def rounded(tensor: Array, dtype: str, name: str) -> Array:
    """To nearest, and contiguous. What the type cannot hold is an error."""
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
    """A checkpoint is float32 whatever its base was, but a config.json in it remembers that."""
    fields = Fields.parse(source.companions.get(CONFIG, "{}"), f"The model's {CONFIG}")
    usual = "bfloat16" if isinstance(source.config, RwkvConfig) else "float32"
    known = source.dtype or fields.get("dtype", str) or fields.get("torch_dtype", str) or usual
    return known if known in FLOATS else "float32"
