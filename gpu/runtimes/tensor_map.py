"""Encodes a CUtensorMap for Hopper's TMA: the `TensorMap` of hopper_ptx.cuh."""

import ctypes

from cuda.bindings import driver

BOX = 64


def encode_tensor_map(address: int, shape: tuple[int, ...]) -> bytes:
    """Encode the map of a bfloat16 tensor (batches, rows, columns), with swizzled boxes."""
    _, rows, columns = shape
    status, description = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        len(shape),
        address,
        [driver.cuuint64_t(length) for length in reversed(shape)],
        [driver.cuuint64_t(stride) for stride in (2 * columns, 2 * columns * rows)],
        [driver.cuuint32_t(length) for length in (BOX, BOX, 1)],
        [driver.cuuint32_t(1)] * len(shape),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status != driver.CUresult.CUDA_SUCCESS:
        raise ValueError(f"TMA cannot read a tensor {shape}: {status.name}.")
    return ctypes.string_at(description.getPtr(), 128)
