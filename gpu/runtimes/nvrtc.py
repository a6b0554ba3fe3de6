"""Compiles a kernel to a cubin with NVRTC. It needs no GPU, so `make kernels` runs it too.

CuPy's compiler would do, but for Hopper's variants: it always names the architecture itself, never
as sm_90a, and NVRTC 12 refuses a second name.
"""

from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from gradgate.gpu.runtimes.architectures import PORTABLE, target_for
from gradgate.gpu.sources import Variant
from gradgate.oracle.spec.errors import BackendUnavailableError

FLAGS = ("-ftz=true", "--device-as-default-execution-space")


class Compiled(NamedTuple):
    cubin: bytes
    ptx: bytes
    warnings: str


def version() -> tuple[int, int]:
    major, minor = _checked(nvrtc.nvrtcVersion())
    return major, minor


def options_for(variant: Variant, architecture: int, portable: bool = False) -> tuple[str, ...]:
    """Return NVRTC's options for an architecture. If `portable`, the source is that of sm_80."""
    (known,) = _checked(nvrtc.nvrtcGetSupportedArchs())
    if not (target := target_for(architecture, known)):
        major, minor = version()
        raise BackendUnavailableError(
            f"NVRTC {major}.{minor} is too old for sm_{architecture}: install the newest wheels of "
            "gradgate's extra cuda13."
        )
    source = [f"-DSOURCE_ARCH={10 * PORTABLE}"] if portable else []
    return (*variant.options, *FLAGS, *source, f"-arch=sm_{target}{'a' * variant.needs_hopper}")


def compile_kernel(source: str, options: tuple[str, ...]) -> Compiled:
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [x.encode() for x in options])
        log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        message = log.decode(errors="replace").strip("\0\n ")
        if status:
            raise RuntimeError(f"A kernel did not compile ({status.name}):\n{message}")
        cubin = _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return Compiled(cubin, _read(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), message)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(program: Any, get_size: Any, get_bytes: Any) -> bytes:
    (size,) = _checked(get_size(program))
    _checked(get_bytes(program, result := bytearray(size)))
    return bytes(result)


def _checked(answer: tuple[Any, ...]) -> list[Any]:
    """Check the status that the bindings return first, and return the results after it."""
    status, *results = answer
    if status:
        raise RuntimeError(f"NVRTC failed with {status.name}.")
    return results
