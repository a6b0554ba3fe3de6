"""Where programs run: on a GPU, or emulated on the CPU."""

from gradgate.gpu.runtimes.base import Runtime
from gradgate.oracle.spec.errors import BackendUnavailableError, GradgateError

__all__ = ["Runtime", "open_runtime"]


def open_runtime(name: str, guarded: bool = False, gpu: int | None = None) -> Runtime:
    """Start `cuda` or `emulated`, or raise BackendUnavailableError with the remedy.

    A `guarded` runtime raises KernelFault at a write outside an allocation. The emulator does
    that for its kernels in any case. `gpu` picks one of several GPUs by its index.
    """
    if name == "emulated":
        from gradgate.gpu.runtimes.emulated import EmulatedRuntime

        return EmulatedRuntime(guarded)
    if name != "cuda":
        raise GradgateError(f"Kernels run on the cuda and emulated back ends, not on {name!r}.")
    try:
        from gradgate.gpu.runtimes.cuda import CudaRuntime
    except ImportError as error:
        raise BackendUnavailableError(
            f"The cuda back end cannot import {error.name or 'CuPy'}: install gradgate's extra "
            "cuda12 or cuda13; `gradgate doctor` says which fits the NVIDIA driver."
        ) from error
    return CudaRuntime(guarded, gpu)
