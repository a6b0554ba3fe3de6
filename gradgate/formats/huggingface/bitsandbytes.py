"""Matrices that bitsandbytes has already quantised.

NAME holds the packed bytes, under any type. Beside it stand NAME.absmax, NAME.quant_map, with
double quantisation NAME.nested_absmax and NAME.nested_quant_map, and a tensor of JSON text.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradgate.formats.huggingface.fp8 import claims_fp8
from gradgate.formats.safetensors_file import RawTensor, StoredTensor
from gradgate.oracle.ops.nf4 import dequantize, unnest
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import Quantization
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.families.wrappers import TEXT_CONFIG
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.layers import Shape
from gradgate.oracle.spec.nf4 import BLOCK, NEST, NF4_VALUES, NestedScales, Nf4

_STATE = ".quant_state.bitsandbytes__"
_SLICE = BLOCK << 14  # weights decoded at a time


@dataclass(frozen=True)
class StoredNf4:
    """The stored tensors of one NF4 matrix. Only double quantisation has `nested` and `offset`."""

    shape: Shape
    packed: StoredTensor
    absmax: StoredTensor
    nested: tuple[StoredTensor, ...] = ()  # the second scales, and their table
    offset: float = 0.0

    @property
    def quantization(self) -> Quantization:
        return "nf4-double" if self.nested else "nf4"

    def read(self) -> Nf4:
        if not self.nested:
            return Nf4(self.shape, self.packed.raw(), self.absmax.floats())
        absmax, values = (part.floats() for part in self.nested)
        scales = NestedScales(self.absmax.raw(), absmax, self.offset, values)
        return Nf4(self.shape, self.packed.raw(), scales)

    def decoded(self) -> Array:
        """Dequantise to float32, in slices, since a head is too large for temporaries."""
        stored = self.read()
        scales = unnest(stored.scales) if isinstance(stored.scales, NestedScales) else stored.scales
        flat = np.empty(math.prod(self.shape), np.float32)
        for start in range(0, flat.size, _SLICE):
            part, end = flat[start : start + _SLICE], start + _SLICE
            packed = stored.packed[start // 2 : end // 2]
            part[:] = dequantize(Nf4(part.shape, packed, scales[start // BLOCK : end // BLOCK]))
        return flat.reshape(self.shape)

    def as_dense(self, dtype: np.dtype[Any]) -> RawTensor:
        return RawTensor.of(self.shape, dtype, lambda: self.decoded().astype(dtype))


def quantization_settings(config: Fields) -> Fields:
    """The quantization_config of a config.json, or else that of its text model."""
    own, text = (x.inner("quantization_config") for x in (config, config.inner(TEXT_CONFIG)))
    return text if text.values and not own.values else own


def claims_nf4(config: Fields) -> bool:
    """Whether config.json declares NF4 quantisation. Any but that and FP8 is an error."""
    settings = quantization_settings(config)
    if config.values.get("quantization"):
        config.refuse("quantization", "gradgate reads only FP8 and bitsandbytes' NF4")
    if not settings.values or claims_fp8(settings):
        return False
    if settings.get("quant_method", str, "bitsandbytes") != "bitsandbytes":
        reason = "gradgate reads only FP8 and bitsandbytes' NF4; use a copy of the model in 16 bits"
        settings.refuse("quant_method", reason)
    if settings.get("load_in_8bit", bool):
        settings.refuse("load_in_8bit", "gradgate reads only 4-bit NF4")
    if settings.get("bnb_4bit_quant_type", str, "nf4") != "nf4":
        settings.refuse("bnb_4bit_quant_type", "gradgate reads only nf4")
    return True


def take_quantized(tensors: dict[str, StoredTensor]) -> dict[str, StoredNf4]:
    """Remove the parts of every quantised matrix from `tensors`, and return the matrices."""
    states = {name: tensors.pop(name) for name in list(tensors) if _STATE in name}
    return {
        (matrix := name.partition(_STATE)[0]): _take(matrix, state, tensors)
        for name, state in states.items()
    }


def _take(name: str, stored: StoredTensor, tensors: dict[str, StoredTensor]) -> StoredNf4:
    origin = f"{name} in {stored.path}"

    def part(suffix: str, dtype: str | None, nbytes: int) -> StoredTensor:
        if (tensor := tensors.pop(name + suffix, None)) is None:
            raise GradgateError(f"{origin} is quantised, but {name}{suffix} is missing.")
        if tensor.nbytes != nbytes or (dtype and (tensor.dtype, len(tensor.shape)) != (dtype, 1)):
            raise GradgateError(
                f"{tensor.name} in {tensor.path} is {tensor.dtype} {tensor.shape}, but a 4-bit "
                f"matrix of shape {shape} needs {nbytes} bytes of {dtype or 'any type'} there."
            )
        return tensor

    state = Fields.parse(stored.raw().tobytes(), f"The quant_state of {origin}")
    shape = _checked_shape(state)
    size = math.prod(shape)
    blocks = -(-size // BLOCK)
    packed = part("", None, -(-size // 2))
    if not np.array_equal(part(".quant_map", "F32", 4 * 16).floats(), NF4_VALUES):
        raise GradgateError(f"The quant_map of {origin} is not NF4's table of values.")
    if "nested_offset" not in state.values:
        return StoredNf4(shape, packed, part(".absmax", "F32", 4 * blocks))
    if state.need("nested_blocksize", int) != NEST:
        state.refuse("nested_blocksize", f"gradgate reads only {NEST}")
    nested = (
        part(".nested_absmax", "F32", 4 * -(-blocks // NEST)),
        part(".nested_quant_map", "F32", 4 * 256),
    )
    offset = state.need("nested_offset", float)
    return StoredNf4(shape, packed, part(".absmax", "U8", blocks), nested, offset)


def _checked_shape(state: Fields) -> Shape:
    if state.need("quant_type", str) != "nf4":
        state.refuse("quant_type", "gradgate reads only nf4")
    if state.need("blocksize", int) != BLOCK:
        state.refuse("blocksize", f"gradgate reads only blocks of {BLOCK}")
    shape = state.values.get("shape")
    if not isinstance(shape, list) or [type(size) for size in shape] != [int, int]:
        state.refuse("shape", "that is not a matrix's")
    return tuple(shape)
