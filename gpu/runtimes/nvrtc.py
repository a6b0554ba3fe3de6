"""Compiles a kernel to a card's machine code. It needs no GPU, so `make kernels` runs it too.

CuPy's compiler would do, but for Hopper's variants: it always names the architecture itself, never
as sm_90a, and NVRTC 12 refuses a second name.
"""

from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from gpu.sources import Variant
from oracle.spec.errors import BackendUnavailableError

FLAGS = ("-ftz=true", "--device-as-default-execution-space")


class Compiled(NamedTuple):
    cubin: bytes
    warnings: str


def version() -> tuple[int, int]:
    major, minor = _checked(nvrtc.nvrtcVersion())
    return major, minor


def options_for(variant: Variant, architecture: int) -> tuple[str, ...]:
    """A card also runs the code of an earlier one of its generation, as sm_121 does sm_120's."""
    (known,) = _checked(nvrtc.nvrtcGetSupportedArchs())
    usable = [x for x in known if x <= architecture and x // 10 == architecture // 10]
    if not usable:
        major, minor = version()
        raise BackendUnavailableError(
            f"NVRTC {major}.{minor} is too old for sm_{architecture}: install the newest wheels of "
            "gradgate's extra cuda13."
        )
    return (*variant.options, *FLAGS, f"-arch=sm_{max(usable)}{'a' * variant.needs_hopper}")


def compile_kernel(source: str, options: tuple[str, ...]) -> Compiled:
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [x.encode() for x in options])
        log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        message = log.decode(errors="replace").strip("\0\n ")
        if status:
            raise RuntimeError(f"A kernel did not compile ({status.name}):\n{message}")
        return Compiled(_read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), message)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(program: Any, get_size: Any, get_bytes: Any) -> bytes:
    (size,) = _checked(get_size(program))
    _checked(get_bytes(program, result := bytearray(size)))
    return bytes(result)


def _checked(answer: tuple[Any, ...]) -> list[Any]:
    """The bindings return a status before their results."""
    status, *results = answer
    if status:
        raise RuntimeError(f"NVRTC failed with {status.name}.")
    return results
