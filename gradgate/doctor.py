"""What each back end needs of a machine, whether it is here, and the remedy if not."""

import re
import warnings
from collections.abc import Iterator
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import NamedTuple

from gpu.runtimes import open_runtime
from gpu.runtimes.architectures import OLDEST
from gpu.runtimes.driver import Card, Driver
from gpu.sources import Variant
from oracle.spec.errors import BackendUnavailableError, GradgateError

CUDAS = (12, 13)  # those that have an extra
LIBRARIES = {"NVRTC": "nvrtc", "cuBLASLt": "cublasLt"}
BINDINGS = {"cuda-bindings": "cuda.bindings.driver", "nvmath-python": "nvmath.bindings.cublasLt"}
EXTRAS = {  # the module that each brings, and what needs it
    "fuzz": ("hypothesis", "gradgate fuzz"),
    "gguf": ("gguf", "export to GGUF"),
    "mpi": ("mpi4py", "several GPUs"),
    "parquet": ("pyarrow", "Parquet files"),
    "tensorboard": ("tensorboardX", "--tensorboard"),
}

_CUPY = re.compile(r"(amd-)?cupy(-cuda\d+x?|-rocm-[\d-]+)?")
_SMALL_KERNEL = Variant("split", (("FAST", 0),))
_INSTALL_DRIVER = (
    "Install NVIDIA's driver, version 525 or newer, until nvidia-smi shows the card. A container "
    "needs the card passed in, as by docker run --gpus all."
)


class Finding(NamedTuple):
    subject: str
    found: str
    remedy: str = ""  # there is one only if something is wrong


def examine_cuda() -> list[Finding]:
    """All that is wrong at once. If nothing is, the back end starts and compiles a kernel."""
    findings, cuda = _driver_and_cards()
    installed = cupy_packages()
    findings.append(cupy := _cupy(installed, cuda))
    if not cupy.remedy:  # its remedy brings the rest too
        extra = _extra_of(installed, cuda)
        findings += _cuda_wheels(extra)
        if not any(finding.remedy for finding in findings):
            findings.append(_start("cuda", "Kernels", f"In a new environment: {_install(extra)}"))
    return findings


def examine_emulator() -> list[Finding]:
    remedy = "Install g++ or clang++ (on Debian: apt install g++), or set CXX to one."
    return [_start("emulated", "C++ compiler", remedy)]


def examine_extras() -> list[Finding]:
    return [
        Finding(extra, f"for {use}", "" if find_spec(module) else _install(extra))
        for extra, (module, use) in EXTRAS.items()
    ]


def cupy_packages() -> dict[str, str]:
    """Their versions by name. All of them write to the one folder `cupy`."""
    found = ((package.metadata["Name"] or "", package) for package in metadata.distributions())
    named = ((name.lower().replace("_", "-"), package) for name, package in found)
    return {name: package.version for name, package in named if _CUPY.fullmatch(name)}


def _driver_and_cards() -> tuple[list[Finding], int]:
    """And the major version of the CUDA to install: the newest that the driver supports."""
    try:
        driver = Driver()
        major, minor = driver.newest_cuda
    except BackendUnavailableError as error:
        return [Finding("Driver", str(error), _INSTALL_DRIVER)], max(CUDAS)
    remedy = _INSTALL_DRIVER if major < min(CUDAS) else ""
    findings = [Finding("Driver", f"for CUDA {major}.{minor}", remedy)]
    try:
        findings += _cards(driver.cards())
    except BackendUnavailableError as error:
        remedy = "See that nvidia-smi shows a card, and that CUDA_VISIBLE_DEVICES does not hide it."
        findings.append(Finding("Card", str(error), remedy))
    return findings, max((cuda for cuda in CUDAS if cuda <= major), default=max(CUDAS))


def _cards(cards: list[Card]) -> Iterator[Finding]:
    """One process takes the first, so only that one has to be new enough."""
    usable = next((i for i, card in enumerate(cards) if card.architecture >= OLDEST), None)
    for index, card in enumerate(cards):
        found, remedy = f"{card.name}, sm_{card.architecture}, {card.gib:.0f} GiB", ""
        if card.architecture < OLDEST:
            found += ", older than Ampere"
        if index == 0 and usable is None:
            remedy = (
                "Use an RTX 3000, an A100 or a newer card. Here, --backend cpu trains small "
                "models, and --backend emulated checks the kernels."
            )
        elif index == 0 and usable:
            remedy = f"Set CUDA_VISIBLE_DEVICES so that {cards[usable].name} comes first."
        yield Finding(f"Card {index}", found, remedy)


def _cupy(installed: dict[str, str], cuda: int) -> Finding:
    found = " and ".join(f"{name} {version}" for name, version in sorted(installed.items()))
    install = _install(f"cuda{cuda}")
    if not installed:
        return Finding("CuPy", "not installed", install)
    replace = f"pip uninstall {' '.join(sorted(installed))} && {install}"
    if len(installed) > 1:
        return Finding("CuPy", f"{found}, which overwrite each other's files", replace)
    if not set(installed) <= {"cupy", *(f"cupy-cuda{x}x" for x in CUDAS if x <= cuda)}:
        return Finding("CuPy", f"{found}, which does not fit CUDA {cuda}", replace)
    if cause := _import_error("cupy"):
        return Finding("CuPy", f"{found}, which does not load: {cause}", replace)
    return Finding("CuPy", found)


def _extra_of(installed: dict[str, str], cuda: int) -> str:
    """A driver for CUDA 13 runs CuPy for 12 too, whose libraries must then be of 12."""
    return f"cuda{next((x for x in CUDAS if f'cupy-cuda{x}x' in installed), cuda)}"


def _cuda_wheels(extra: str) -> Iterator[Finding]:
    for name, module in BINDINGS.items():
        cause = _import_error(module)
        yield Finding(name, cause or "installed", _install(extra) if cause else "")
    for name, library in LIBRARIES.items():
        try:  # the search that CuPy and nvmath-python make
            loaded = import_module("cuda.pathfinder").load_nvidia_dynamic_lib(library)
        except (ImportError, RuntimeError, OSError):
            yield Finding(name, "not found", _install(extra))
        else:
            yield Finding(name, str(loaded.abs_path))


def _start(backend: str, subject: str, remedy: str) -> Finding:
    try:
        runtime = open_runtime(backend)
        runtime.load([_SMALL_KERNEL])
    except BackendUnavailableError as error:
        return Finding(subject, str(error).rsplit(": ", 1)[0], remedy)
    except GradgateError:
        raise
    except Exception as error:  # each compiler and library fails in its own way
        return Finding(subject, _cause(error), remedy)
    return Finding(subject, runtime.toolchain)


def _import_error(module: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):
            import_module(module)
    except Exception as error:  # a broken installation raises anything
        return _cause(error.__cause__ or error)
    return ""


def _cause(error: BaseException) -> str:
    return " ".join(str(error).split())[:200]


def _install(extra: str) -> str:
    """By name only if pip has it already, since it would otherwise look for that on an index."""
    installed = any(x.read_text("INSTALLER") for x in metadata.distributions(name="gradgate"))
    return f'pip install "{"gradgate" if installed else "."}[{extra}]"'
