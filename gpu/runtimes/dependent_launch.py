"""Programmatic dependent launch, which CuPy lacks. ptx.cuh has the kernels' side of it."""

import ctypes
from collections.abc import Sequence

import numpy as np
from cuda.bindings import driver

from gradgate.gpu.launches import KernelLaunch


def launch_early(
    function: int, launch: KernelLaunch, values: Sequence[object], stream: int
) -> None:
    """Queue a kernel that may start before the one before it in the stream has ended."""
    early, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = *launch.grid, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.block, 1, 1
    config.sharedMemBytes, config.hStream = launch.shared_bytes, driver.CUstream(stream)
    config.attrs, config.numAttrs = [early], 1
    arrays = [np.array(value) for value in values]
    pointers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
    arguments = ctypes.addressof(pointers)
    (status,) = driver.cuLaunchKernelEx(config, driver.CUfunction(function), arguments, 0)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{launch.name} could not be launched: {status.name}.")
