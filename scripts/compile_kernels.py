"""Compile every kernel variant with each supported NVRTC, for each supported architecture.

This needs no GPU, only the `compilers` extra. A warning counts as a failure.
Hopper's variants are compiled for sm_90a alone, and none for a card whose shared memory it exceeds.
"""

import argparse
import ctypes
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib import metadata
from itertools import product
from typing import NamedTuple

from gpu.runtimes.architectures import COMPILED, HOPPER, shared_limit
from parity.inventory import variants_within

WHEELS = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"}


class Job(NamedTuple):
    label: str
    source: str
    options: tuple[str, ...]
    version: int
    arch: str


@cache
def load_nvrtc(version: int) -> ctypes.CDLL:
    """Load it by its path in the wheel, since a search could find another one."""
    wheel = WHEELS[version]
    try:
        paths = {file.name: str(file.locate()) for file in metadata.files(wheel) or ()}
        library = paths[f"libnvrtc.so.{version}"]
    except (metadata.PackageNotFoundError, KeyError):
        sys.exit(f"NVRTC {version} is missing: install {wheel}, or the `compilers` extra.")
    for name, path in paths.items():
        if name.startswith("libnvrtc-builtins.so"):
            ctypes.CDLL(path)  # NVRTC will ask for it by name alone

    nvrtc, major, minor = ctypes.CDLL(library), ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    if major.value != version:
        sys.exit(f"{wheel} holds NVRTC {major.value}.{minor.value}, not {version}.")
    nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
    return nvrtc


def complaint(job: Job) -> str:
    """Compile to machine code -> what went wrong, or nothing."""
    nvrtc, program = load_nvrtc(job.version), ctypes.c_void_p()
    options = [option.encode() for option in (*job.options, f"-arch={job.arch}")]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), job.source.encode(), None, 0, None, None)
    status = nvrtc.nvrtcCompileProgram(
        program, len(options), (ctypes.c_char_p * len(options))(*options)
    )
    log_size, cubin_size = ctypes.c_size_t(), ctypes.c_size_t()
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(log_size))
    nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(cubin_size))
    log = ctypes.create_string_buffer(log_size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))

    if message := log.value.decode(errors="replace").strip():
        return message
    if status or not cubin_size.value:
        return f"No machine code came out ({nvrtc.nvrtcGetErrorString(status).decode()})."
    return ""


def main() -> int:
    parser = argparse.ArgumentParser(prog="make kernels", description=__doc__)
    parser.add_argument("--match", default="", help="only variants whose label contains this")
    parser.add_argument("--nvrtc", nargs="+", type=int, choices=WHEELS, default=list(WHEELS))
    parser.add_argument("--arch", nargs="+", type=int, default=COMPILED, help="89 is sm_89")
    arguments = parser.parse_args()

    usable = {arch: variants_within(shared_limit(arch)) for arch in arguments.arch}
    matching = {v for found in usable.values() for v in found if arguments.match in v.label}
    variants = sorted(matching, key=lambda variant: variant.label)
    if not variants:
        sys.exit(f"No variant's label contains {arguments.match!r}.")
    for version in arguments.nvrtc:
        load_nvrtc(version)
    jobs = [
        Job(
            variant.label,
            variant.source(),
            variant.options,
            version,
            f"sm_{arch}{'a' * variant.needs_hopper}",
        )
        for variant, version, arch in product(variants, arguments.nvrtc, arguments.arch)
        if variant in usable[arch] and (arch == HOPPER or not variant.needs_hopper)
    ]
    if not jobs:
        sys.exit("Hopper's variants are compiled only for sm_90.")

    print(f"Compiling {len(variants)} variants, {len(jobs)} times in all.", flush=True)
    failed = 0
    with ProcessPoolExecutor() as pool:
        for job, message in zip(jobs, pool.map(complaint, jobs), strict=True):
            if message:
                failed += 1
                print(f"FAILED {job.label}, NVRTC {job.version}, {job.arch}\n{message}\n")
    print(f"kernels: {len(jobs) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
