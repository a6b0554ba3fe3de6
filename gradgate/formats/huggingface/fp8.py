"""Matrices that were published in FP8: E4M3 codes, beside a grid of scales that multiply them.

The grid has one scale for the whole matrix, for each row, or for each block. The scales of
activations and of the key/value cache are for serving, and are left out.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradgate.formats.safetensors_file import RawTensor, StoredTensor
from gradgate.formats.weights import finite
from gradgate.oracle.ops.fp8 import VALUES
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.fp8 import BLOCK
from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.layers import Shape

METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")

_SCALES = ("_scale_inv", "_scale")  # after the matrix's name. Both multiply.
_FOR_SERVING = ("input_scale", "activation_scale", "output_scale", "prob_output_scale",
                "q_scale", "k_scale", "v_scale", "kv_scale")  # fmt: skip


@dataclass(frozen=True)
class StoredFp8:
    """The stored tensors of one matrix. Each scale is for a `block` of rows and columns."""

    codes: StoredTensor
    scales: StoredTensor
    block: tuple[int, int]

    @property
    def shape(self) -> Shape:
        return self.codes.shape

    def decoded(self) -> Array:
        """The matrix in float32."""
        (rows, columns), (height, width) = self.shape, self.block
        scales = self.scales.floats().astype(np.float32).reshape(math.ceil(rows / height), -1)
        if (scales < 0).any():
            raise GradgateError(f"{self.scales.name} in {self.scales.path} has a negative scale.")
        matrix = VALUES[self.codes.raw()].reshape(rows, columns)
        for top, own in zip(range(0, rows, height), scales, strict=True):
            with np.errstate(over="ignore"):
                matrix[top : top + height] *= own.repeat(width)[:columns]
        return finite(matrix, self.codes.name, self.codes.path)

    def as_dense(self, dtype: np.dtype[Any]) -> RawTensor:
        return RawTensor.of(self.shape, dtype, lambda: self.decoded().astype(dtype))


def claims_fp8(settings: Fields) -> bool:
    """Whether a quantization_config declares FP8. Its tool's other formats are an error."""
    method = settings.get("quant_method", str)
    if method == "compressed-tensors":
        if settings.get("format", str) not in ("float-quantized", "naive-quantized"):
            settings.refuse("format", "gradgate reads only its FP8; use the model in 16 bits")
        if settings.values.get("transform_config"):
            settings.refuse("transform_config", "gradgate does not rotate activations")
    if method == "modelopt" and settings.get("quant_algo", str) != "FP8":
        settings.refuse("quant_algo", 'gradgate reads only "FP8"; use the model in 16 bits')
    return method in METHODS


def take_fp8(tensors: dict[str, StoredTensor], settings: Fields) -> dict[str, StoredFp8]:
    """Remove the parts of every FP8 matrix from `tensors`, and return the matrices."""
    if not claims_fp8(settings):
        return {}
    for name in [name for name in tensors if name.rpartition(".")[2] in _FOR_SERVING]:
        del tensors[name]
    matrices = {}
    for name in [name for name, tensor in tensors.items() if tensor.dtype == "F8_E4M3"]:
        codes = tensors.pop(name)
        found = [tensors.pop(name + suffix) for suffix in _SCALES if name + suffix in tensors]
        if len(found) != 1 or len(codes.shape) != 2:
            raise GradgateError(
                f"{name} in {codes.path} is stored in FP8, so it must be a matrix with either "
                f"{name}{_SCALES[0]} or {name}{_SCALES[1]} beside it."
            )
        matrices[name] = StoredFp8(codes, found[0], _block(codes, found[0], settings))
    return matrices


def _block(codes: StoredTensor, scales: StoredTensor, settings: Fields) -> tuple[int, int]:
    rows, columns = codes.shape
    grid = (*scales.shape, 1, 1)[:2] if len(scales.shape) <= 2 else None
    blocks = _declared_blocks(settings)
    # With a weight_block_size, a 2-D grid of any other size is a damaged one.
    if len(scales.shape) < 2 or not settings.values.get("weight_block_size"):
        blocks = [(rows, columns), (1, columns), *blocks]
    for block in blocks:
        if min(block) and grid == (math.ceil(rows / block[0]), math.ceil(columns / block[1])):
            return min(block[0], rows), min(block[1], columns)
    raise GradgateError(
        f"{scales.name} in {scales.path} has shape {scales.shape}, which is no grid of scales that "
        f"its quantization_config allows for a matrix {codes.shape}."
    )


def _declared_blocks(settings: Fields) -> list[tuple[int, int]]:
    groups = settings.inner("config_groups")
    places = [(settings, "weight_block_size")]
    places += [(groups.inner(x).inner("weights"), "block_structure") for x in groups.values]
    blocks = []
    for fields, key in places:
        match fields.values.get(key):
            case [int(height), int(width)] if min(height, width) >= 1:
                blocks.append((height, width))
            case other if other is not None:
                fields.refuse(key, "it must be two whole numbers of at least 1")
    return blocks or [(BLOCK, BLOCK)]
