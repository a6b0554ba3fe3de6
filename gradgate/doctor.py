"""What each back end needs of a machine, whether it is here, and the remedy if not."""

import re
import shlex
import sys
import warnings
from collections.abc import Iterator
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import NamedTuple

from gradgate.gpu.runtimes import open_runtime
from gradgate.gpu.runtimes.architectures import OLDEST
from gradgate.gpu.runtimes.driver import Driver, Gpu
from gradgate.gpu.sources import Variant
from gradgate.oracle.spec.errors import BackendUnavailableError, GradgateError

CUDAS = (12, 13)  # those that have an extra
LIBRARIES = {"nvrtc": "nvidia-cuda-nvrtc", "cublasLt": "nvidia-cublas"}  # wheels of CUDA 13
BINDINGS = {"cuda-bindings": "cuda.bindings.driver", "nvmath-python": "nvmath.bindings.cublasLt"}
EXTRAS = {  # the module that each brings, and what needs it
    "fuzz": ("hypothesis", "gradgate fuzz"),
    "gguf": ("gguf", "export to GGUF"),
    "datasets": ("datasets", "data sets on the Hub"),
    "lm-eval": ("lm_eval", "eval --tasks"),
    "mpi": ("mpi4py", "several GPUs"),
    "parquet": ("pyarrow", "Parquet files"),
    "tensorboard": ("tensorboardX", "--tensorboard"),
    "wandb": ("wandb", "--wandb"),
}

_CUPY = re.compile(r"(amd-)?cupy(-cuda\d+x?|-rocm-[\d-]+)?")
_SMALL_KERNEL = Variant("split", (("FAST", 0),))
_INSTALL_DRIVER = (
    "Install NVIDIA's driver, version 525 or newer, until nvidia-smi shows the GPU. A container "
    "needs the GPU passed in, as by docker run --gpus all."
)


class Finding(NamedTuple):
    subject: str
    found: str
    remedy: str = ""  # there is one only if something is wrong


def examine_cuda() -> list[Finding]:
    """Find all that the cuda back end lacks. If nothing, start it and compile a kernel."""
    findings, cuda = _driver_and_gpus()
    cupys = {name: version for name, version in _packages().items() if _CUPY.fullmatch(name)}
    findings.append(cupy := _cupy(cupys, cuda))
    if not cupy.remedy:  # its remedy brings the rest too
        # A driver for CUDA 13 runs CuPy for 12 too.
        cupys_cuda = next((x for x in CUDAS if f"cupy-cuda{x}x" in cupys), cuda)
        findings += _cuda_wheels(cupys_cuda, cuda)
        if not any(finding.remedy for finding in findings):
            remedy = f"Install gradgate with its extra cuda{cuda} in a new environment."
            findings.append(_start("cuda", "Kernels", remedy))
    return findings


def examine_emulator() -> list[Finding]:
    remedy = "Install g++ or clang++ (on Debian: apt install g++), or set CXX to one."
    return [_start("emulated", "C++ compiler", remedy)]


def examine_extras() -> list[Finding]:
    return [
        Finding(extra, f"for {use}", "" if find_spec(module) else _install(extra))
        for extra, (module, use) in EXTRAS.items()
    ]


def _driver_and_gpus() -> tuple[list[Finding], int]:
    """Examine the driver and GPUs -> the findings, and the newest CUDA that it supports."""
    try:
        driver = Driver()
        major, minor = driver.newest_cuda
    except BackendUnavailableError as error:
        return [Finding("Driver", str(error), _INSTALL_DRIVER)], max(CUDAS)
    remedy = _INSTALL_DRIVER if major < min(CUDAS) else ""
    findings = [Finding("Driver", f"for CUDA {major}.{minor}", remedy)]
    try:
        findings += _gpus(driver.gpus())
    except BackendUnavailableError as error:
        remedy = "See that nvidia-smi shows a GPU, and that CUDA_VISIBLE_DEVICES does not hide it."
        findings.append(Finding("GPU", str(error), remedy))
    return findings, max((cuda for cuda in CUDAS if cuda <= major), default=max(CUDAS))


def _gpus(gpus: list[Gpu]) -> Iterator[Finding]:
    """Describe each GPU. One process takes the first, so only that has to be new enough."""
    usable = next((i for i, gpu in enumerate(gpus) if gpu.architecture >= OLDEST), None)
    for index, gpu in enumerate(gpus):
        found, remedy = f"{gpu.name}, sm_{gpu.architecture}, {gpu.gib:.0f} GiB", ""
        if gpu.architecture < OLDEST:
            found += ", older than Ampere"
        if index == 0 and usable is None:
            remedy = (
                "Use an RTX 3000, an A100 or a newer GPU. Here, --backend cpu trains small "
                "models, and --backend emulated checks the kernels."
            )
        elif index == 0 and usable:
            remedy = f"Set CUDA_VISIBLE_DEVICES so that {gpus[usable].name} comes first."
        yield Finding(f"GPU {index}", found, remedy)


def _cupy(cupys: dict[str, str], cuda: int) -> Finding:
    """Examine CuPy. All its packages write to one folder, and both of NCCL's to one too."""
    found = " and ".join(f"{name} {version}" for name, version in sorted(cupys.items()))
    nccls = [f"nvidia-nccl-cu{x}" for x in CUDAS] if len(cupys) > 1 else []
    remedy = _install(f"cuda{cuda}", *cupys, *nccls, *_too_new_for(cuda))
    if not cupys:
        return Finding("CuPy", "not installed", remedy)
    if len(cupys) > 1:
        return Finding("CuPy", f"{found}, which overwrite each other's files", remedy)
    if not set(cupys) <= {"cupy", *(f"cupy-cuda{x}x" for x in CUDAS if x <= cuda)}:
        return Finding("CuPy", f"{found}, which does not fit CUDA {cuda}", remedy)
    if cause := _import_error("cupy"):
        return Finding("CuPy", f"{found}, which does not load: {cause}", remedy)
    return Finding("CuPy", found)


def _cuda_wheels(cupys_cuda: int, drivers_cuda: int) -> Iterator[Finding]:
    extra = f"cuda{cupys_cuda}"
    for package, module in BINDINGS.items():
        cause = _import_error(module)
        yield Finding(package, cause or "installed", _install(extra, package) if cause else "")
    for library, wheel in LIBRARIES.items():
        try:  # the search that CuPy and the bindings make
            path = str(import_module("cuda.pathfinder").load_nvidia_dynamic_lib(library).abs_path)
        except (ImportError, RuntimeError, OSError):
            yield Finding(
                library, "not found", _install(extra, wheel + "-cu12" * (cupys_cuda == 12))
            )
            continue
        if (major := re.search(r"\.so\.(\d+)", path)) and int(major[1]) > drivers_cuda:
            remedy = _install(extra, *_too_new_for(drivers_cuda))
            yield Finding(library, f"{path}, which is too new for the driver", remedy)
        else:
            yield Finding(library, path)


def _too_new_for(cuda: int) -> list[str]:
    """The wheels to remove for an older driver, since the search prefers CUDA 13's."""
    return [*LIBRARIES.values(), "nvidia-cuda-runtime", "nvidia-nccl-cu13"] if cuda < 13 else []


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


def _install(extra: str, *unwanted: str) -> str:
    """The pip command for an extra. It first removes the `unwanted`, which pip would keep."""
    pip, packages = f"{shlex.quote(sys.executable)} -m pip", _packages()
    # By name only if pip has it already, since it would otherwise look for that on an index.
    install = f'{pip} install "{"gradgate" if "gradgate" in packages else "."}[{extra}]"'
    removed = " ".join(sorted(packages.keys() & unwanted))
    return f"{pip} uninstall {removed} && {install}" if removed else install


def _packages() -> dict[str, str]:
    """The installed packages' versions by name. A checkout's own metadata does not count."""
    installed = (x for x in metadata.distributions() if x.read_text("INSTALLER") is not None)
    return {(x.metadata["Name"] or "").lower().replace("_", "-"): x.version for x in installed}
