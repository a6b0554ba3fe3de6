"""Lists the GPUs through NVIDIA's driver library, which works even where CuPy is missing."""

import ctypes
from typing import NamedTuple

from gradgate.oracle.spec.errors import BackendUnavailableError

LIBRARY = "libcuda.so.1"

_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*


class Gpu(NamedTuple):
    name: str
    architecture: int
    gib: float


class Driver:
    """The CUDA driver API. A failure raises BackendUnavailableError with the driver's message."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(LIBRARY)
        except OSError as error:
            raise BackendUnavailableError(f"{LIBRARY} cannot be loaded") from error

    @property
    def newest_cuda(self) -> tuple[int, int]:
        """The newest CUDA version that the driver supports, as (major, minor)."""
        major, rest = divmod(self._number("cuDriverGetVersion"), 1000)
        return major, rest // 10

    def gpus(self) -> list[Gpu]:
        """List the GPUs that CUDA_VISIBLE_DEVICES leaves visible, in its order."""
        self._call("cuInit", 0)
        count = self._number("cuDeviceGetCount")
        return [self._gpu(self._number("cuDeviceGet", index)) for index in range(count)]

    def _gpu(self, device: int) -> Gpu:
        name, nbytes = ctypes.create_string_buffer(256), ctypes.c_size_t()
        self._call("cuDeviceGetName", name, len(name), device)
        self._call("cuDeviceTotalMem_v2", ctypes.byref(nbytes), device)
        major, minor = (self._number("cuDeviceGetAttribute", x, device) for x in (_MAJOR, _MINOR))
        return Gpu(name.value.decode(errors="replace"), 10 * major + minor, nbytes.value / 2**30)

    def _number(self, function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        self._call(function, ctypes.byref(answer), *arguments)
        return answer.value

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            text = ctypes.c_char_p()
            self._library.cuGetErrorString(status, ctypes.byref(text))
            raise BackendUnavailableError(text.value.decode() if text.value else f"error {status}")
