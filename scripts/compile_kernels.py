"""Compile every kernel variant with each supported NVRTC, for each supported architecture.

This needs no GPU, only the `compilers` extra. A warning counts as a failure. Hopper's variants are
compiled for sm_90a alone, FP8's from sm_89 on, and none for a GPU whose shared memory it exceeds.
Each of sm_80's is also compiled as GRADGATE_PORTABLE=1 would on Hopper, and must give the same PTX.
"""

import argparse
import ctypes
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib import metadata
from itertools import groupby

from gradgate.gpu.runtimes import nvrtc
from gradgate.gpu.runtimes.architectures import ADA, COMPILED, HOPPER, PORTABLE, shared_limit
from gradgate.gpu.sources import Variant
from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.gate.inventory import variants_within

WHEELS = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"}

Job = tuple[Variant, int]  # and the architecture


def libraries_of(version: int) -> list[str]:
    """The paths of NVRTC and its built-ins within their wheel."""
    try:
        files = metadata.files(WHEELS[version]) or ()
    except metadata.PackageNotFoundError:
        sys.exit(f"NVRTC {version} is missing: install the `compilers` extra.")
    names = "libnvrtc.so", "libnvrtc-builtins.so"
    return [str(file.locate()) for file in files if file.name.startswith(names)]


def use_nvrtc(version: int, libraries: list[str]) -> None:
    """Loads this NVRTC. The bindings prefer one that is loaded to any that they would find."""
    for library in libraries:
        ctypes.CDLL(library)
    if nvrtc.version()[0] != version:
        sys.exit(f"NVRTC {nvrtc.version()} was loaded in place of {version}.")


def portable_ptx(variant: Variant) -> bytes:
    """The PTX of the portable path on Hopper, with sm_80's name for its target."""
    options = nvrtc.options_for(variant, HOPPER, portable=True)
    ptx = nvrtc.compile_kernel(variant.source(), options).ptx
    return ptx.replace(b".target sm_%d" % HOPPER, b".target sm_%d" % PORTABLE)


def complaint(job: Job) -> str:
    """Compiles a variant, and returns what went wrong, or nothing."""
    variant, architecture = job
    try:
        compiled = nvrtc.compile_kernel(variant.source(), nvrtc.options_for(variant, architecture))
        if architecture == PORTABLE and portable_ptx(variant) != compiled.ptx:
            return f"On sm_{HOPPER}, the portable path has other PTX than this."
    except (GradgateError, RuntimeError) as error:
        return str(error)
    return compiled.warnings or ("" if compiled.cubin else "No machine code came out.")


def failures(jobs: list[Job], version: int) -> int:
    count, setup = 0, (version, libraries_of(version))
    with ProcessPoolExecutor(initializer=use_nvrtc, initargs=setup) as pool:
        messages = pool.map(complaint, jobs)
        for variant, architecture in jobs:
            name = f"{variant.label}, NVRTC {version}, sm_{architecture}"
            try:
                message = next(messages)
            except BrokenProcessPool:
                sys.exit(f"The compiler crashed on {name}, or on a variant just after it.")
            if message:
                count += 1
                print(f"FAILED {name}\n{message}\n")
    return count


def in_turn(jobs: list[Job], count: int) -> list[list[Job]]:
    """Deals the jobs to `count` compilers. Each gets every file on every architecture."""
    shares: list[list[Job]] = [[] for _ in range(count)]
    for (_, architecture), group in groupby(jobs, lambda job: (job[0].file, job[1])):
        own = list(group)
        for turn, share in enumerate(shares, architecture):  # so sm_89 differs from the rest
            share += own[turn % count :: count] or own
    return shares


def main() -> int:
    parser = argparse.ArgumentParser(prog="make kernels", description=__doc__)
    parser.add_argument("--match", default="", help="only variants whose label contains this")
    parser.add_argument("--nvrtc", nargs="+", type=int, choices=WHEELS, default=list(WHEELS))
    parser.add_argument("--arch", nargs="+", type=int, default=COMPILED, help="89 is sm_89")
    parser.add_argument(
        "--alternate", action="store_true", help="the NVRTCs take a file's variants in turn"
    )
    arguments = parser.parse_args()

    jobs = [
        (variant, architecture)
        for architecture in arguments.arch
        for variant in sorted(variants_within(shared_limit(architecture)), key=lambda v: v.label)
        if arguments.match in variant.label
        and (architecture == HOPPER or not variant.needs_hopper)
        and (architecture >= ADA or not variant.needs_fp8)
    ]
    if not jobs:
        sys.exit(f"No variant for these architectures has {arguments.match!r} in its label.")

    versions = arguments.nvrtc
    shares = in_turn(jobs, len(versions)) if arguments.alternate else [jobs] * len(versions)
    total = sum(map(len, shares))
    print(f"Compiling {len(dict(jobs))} variants, {total} times in all.", flush=True)
    failed = sum(map(failures, shares, versions))
    print(f"kernels: {total - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
