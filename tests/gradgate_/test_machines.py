"""Machines that lack something or have other cards: what commands say there, `doctor` above all."""

import re
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

import gpu.runtimes
from gpu.runtimes.base import KernelFault
from gpu.sources import Variant
from oracle.spec.errors import GradgateError
from parity.cases import CASES
from parity.variants import applies

LIBRARIES = (
    *("cupy", "cupy.cuda", "cuda", "cuda.bindings", "cuda.bindings.driver", "cuda.pathfinder"),
    *("nvmath", "nvmath.bindings", "nvmath.bindings.cublasLt"),
)
USERS = ("cuda", "cublas", "box_map", "nvrtc")
NVRTC_RESULTS = {
    "Version": (12, 8),
    "GetSupportedArchs": ([75, 80, 86, 89, 90, 100, 120],),
    "CreateProgram": ("program",),
    **dict.fromkeys(("GetProgramLogSize", "GetCUBINSize"), (0,)),
    **dict.fromkeys(("CompileProgram", "GetProgramLog", "GetCUBIN"), ()),
}


class DriverError(Exception):
    pass


@pytest.fixture
def cuda(monkeypatch, tmp_path):
    """Stands in for all of the libraries, on an H200. What imports them does so afresh."""
    library = MagicMock()
    library.cuda = library.runtime = library
    library.CUDARuntimeError = DriverError
    library.getDeviceProperties.return_value = {
        "name": b"H200",
        "multiProcessorCount": 132,
        "sharedMemPerBlockOptin": 227 << 10,
        "major": 9,
        "minor": 0,
    }
    library.__version__ = "14.2.0"
    for call, results in NVRTC_RESULTS.items():
        getattr(library.nvrtc, f"nvrtc{call}").return_value = (0, *results)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # its kernels are empty
    monkeypatch.delenv("GRADGATE_PORTABLE", raising=False)
    for name in LIBRARIES:
        monkeypatch.setitem(sys.modules, name, library)
    for name in USERS:  # set first, so that the stand-in's users are dropped afterwards
        monkeypatch.setitem(sys.modules, f"gpu.runtimes.{name}", None)
        monkeypatch.setattr(gpu.runtimes, name, None, raising=False)
        del sys.modules[f"gpu.runtimes.{name}"]
        monkeypatch.delattr(gpu.runtimes, name)
    return library


@pytest.mark.parametrize(
    ("missing", "remedy"),
    [
        ("CuPy", "install gradgate's extra cuda12 or cuda13"),
        ("driver", "check the driver with nvidia-smi"),
        ("NVRTC", "reinstall gradgate's extra cuda12 or cuda13"),
    ],
)
def test_the_cpu_trains_and_a_gpu_request_names_the_remedy(train, cuda, missing, remedy):
    if missing == "CuPy":
        sys.modules["cupy"] = None
    elif missing == "driver":
        cuda.Device.side_effect = DriverError("cudaErrorInsufficientDriver")
    else:
        cuda.nvrtc.nvrtcVersion.side_effect = OSError("libnvrtc.so: no such file")
    refused, fallen_back = train("--backend", "cuda"), train("--backend", "auto")
    assert (refused.status, fallen_back.status) == (2, 0)
    assert remedy in refused.err
    assert fallen_back.err == refused.err.replace("Error:", "Using the cpu back end.")


def test_the_switch_makes_any_card_an_rtx_4090(cuda, monkeypatch):
    own = gpu.runtimes.open_runtime("cuda")
    monkeypatch.setenv("GRADGATE_PORTABLE", "1")
    forced = gpu.runtimes.open_runtime("cuda")
    assert (own.device, own.hopper, own.shared_limit) == ("H200", True, 232_448)
    assert (forced.device, forced.hopper) == ("H200 (portable)", False)
    assert (forced.architecture, forced.shared_limit) == (89, 101_376)
    case = CASES["hopper-attention-grouped"]
    assert (applies(case, own, "fast"), applies(case, forced, "fast")) == (True, False)


def test_the_forced_limit_counts_static_shared_memory_too(cuda, monkeypatch):
    monkeypatch.setenv("GRADGATE_PORTABLE", "1")
    runtime, variant = gpu.runtimes.open_runtime("cuda"), Variant("split", ())
    kernel = cuda.RawModule.return_value.get_function.return_value
    kernel.max_dynamic_shared_size_bytes, kernel.shared_size_bytes = 47 << 10, 1 << 10
    runtime.load([variant])
    launch = MagicMock(variant=variant, shared_bytes=98 << 10)
    launch.name = "split_tf32"
    runtime.run(launch)
    launch.shared_bytes += 1
    with pytest.raises(KernelFault, match="split_tf32 needs 101377 bytes"):
        runtime.run(launch)
    assert kernel.call_count == 1


@pytest.mark.parametrize(
    ("card", "portable", "file", "target"),
    [
        ((9, 0), "0", "hopper_product", b"-arch=sm_90a"),
        ((9, 0), "0", "split", b"-arch=sm_90"),
        ((9, 0), "1", "split", b"-arch=sm_90"),
        ((12, 1), "0", "split", b"-arch=sm_120"),
    ],
)
def test_nvrtc_is_told_one_architecture_and_asked_once(
    cuda, monkeypatch, card, portable, file, target
):
    """NVRTC 12 refuses two."""
    monkeypatch.setenv("GRADGATE_PORTABLE", portable)
    cuda.getDeviceProperties.return_value |= {"major": card[0], "minor": card[1]}
    for _ in range(2):
        gpu.runtimes.open_runtime("cuda").load([Variant(file, ())])
    (call,) = cuda.nvrtc.nvrtcCompileProgram.call_args_list
    assert [option for option in call.args[2] if b"arch" in option] == [target]


def test_a_card_of_a_generation_that_nvrtc_does_not_know_names_the_remedy(cuda):
    cuda.getDeviceProperties.return_value |= {"major": 11, "minor": 0}
    with pytest.raises(GradgateError, match=r"NVRTC 12.8 is too old for sm_110: .* cuda13"):
        gpu.runtimes.open_runtime("cuda").load([Variant("split", ())])


def test_a_misspelt_switch_is_refused(cuda, monkeypatch):
    monkeypatch.setenv("GRADGATE_PORTABLE", "yes")
    with pytest.raises(GradgateError, match="GRADGATE_PORTABLE must be one of 0, 1, not 'yes'"):
        gpu.runtimes.open_runtime("cuda")


@pytest.fixture(scope="module")
def fake_driver(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "fake.so"
    source = Path(__file__).with_name("fake_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    return str(library)


@pytest.fixture
def doctor(cli, cuda, fake_driver, monkeypatch, tmp_path):
    """Examines a sound machine but for the arguments, and gives each problem with its remedy."""

    def run(*flags, driver=13000, cards="090", packages=("cupy-cuda13x", "gradgate")):
        monkeypatch.setattr("gpu.runtimes.driver.LIBRARY", fake_driver if driver else "absent.so")
        monkeypatch.setenv("FAKE_CUDA", str(driver))
        monkeypatch.setenv("FAKE_CARDS", cards)
        for name in packages:
            folder = tmp_path / f"{name.replace('-', '_')}-14.2.0.dist-info"
            folder.mkdir(exist_ok=True)
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: 14.2.0\n")
            (folder / "INSTALLER").write_text("pip\n")
        search = metadata.Distribution.discover
        monkeypatch.setattr(metadata, "distributions", lambda **k: search(path=[tmp_path], **k))
        result = cli("doctor", *flags)
        result.out = result.out.replace(f"{shlex.quote(sys.executable)} -m pip", "pip")
        problems = dict(re.findall(r"PROBLEM +(.*)\n +Remedy: (.*)", result.out))
        return SimpleNamespace(status=result.status, out=result.out, problems=problems)

    return run


def test_a_sound_machine_has_no_problem(doctor):
    found = doctor("--backend", "cuda")
    assert (found.status, found.problems) == (0, {})
    assert "Driver: for CUDA 13.0" in found.out
    assert "Card 0: Fake 90, sm_90, 24 GiB" in found.out
    assert found.out.endswith("Back ends that work here: cuda, emulated, cpu.\n")


@pytest.mark.parametrize(
    ("machine", "problem", "remedy"),
    [
        ({"driver": None}, "Driver: absent.so cannot be loaded", "Install NVIDIA's driver"),
        ({"cards": ""}, "Card: no CUDA-capable device is detected", "CUDA_VISIBLE_DEVICES"),
        (
            {"cards": "075"},
            "Card 0: Fake 75, sm_75, 24 GiB, older than Ampere",
            "an A100 or a newer",
        ),
        ({"cards": "061120"}, "sm_61, 24 GiB, older than Ampere", "so that Fake 120 comes first"),
        ({"packages": ["gradgate"]}, "CuPy: not installed", 'pip install "gradgate[cuda13]"'),
        ({"packages": [], "driver": 12040}, "CuPy: not installed", 'pip install ".[cuda12]"'),
        ({"packages": [], "driver": 14000}, "CuPy: not installed", 'pip install ".[cuda13]"'),
        (
            {"packages": ["cupy-cuda13x", "cupy_cuda12x"]},
            "cupy-cuda12x 14.2.0 and cupy-cuda13x 14.2.0, which overwrite",
            'pip uninstall cupy-cuda12x cupy-cuda13x && pip install ".[cuda13]"',
        ),
        (
            {"driver": 12080},
            "cupy-cuda13x 14.2.0, which does not fit CUDA 12",
            'pip uninstall cupy-cuda13x && pip install "gradgate[cuda12]"',
        ),
        (
            {"driver": 12080, "packages": ["cupy-cuda13x", "nvidia-cublas", "nvidia-cublas-cu12"]},
            "which does not fit CUDA 12",
            'pip uninstall cupy-cuda13x nvidia-cublas && pip install ".[cuda12]"',
        ),
        ({"driver": 11080}, "Driver: for CUDA 11.8", "version 525 or newer"),
    ],
)
def test_the_doctor_names_the_remedy(doctor, machine, problem, remedy):
    found = doctor("--backend", "cuda", **machine)
    ((said, advised),) = found.problems.items()
    assert (found.status, problem in said, remedy in advised) == (1, True, True)
    assert found.out.endswith("Back ends that work here: emulated, cpu.\n")


def test_an_old_second_card_is_no_problem(doctor):
    assert doctor(cards="080075").problems == {}


@pytest.mark.parametrize(
    ("library", "first"), [("nvrtc", ""), ("cublasLt", "pip uninstall nvidia-cublas-cu12 && ")]
)
def test_a_missing_or_damaged_cuda_wheel_is_that_of_the_installed_cupy(
    doctor, cuda, library, first
):
    def load(wanted):
        if wanted == library:
            raise RuntimeError(f"Failure finding {wanted}")
        return SimpleNamespace(abs_path=wanted)

    cuda.load_nvidia_dynamic_lib = load
    found = doctor(packages=["cupy-cuda12x", "gradgate", "nvidia-cublas-cu12"])
    assert found.problems == {f"{library}: not found": first + 'pip install "gradgate[cuda12]"'}


def test_a_cuda_wheel_that_is_too_new_for_the_driver_must_go(doctor, cuda):
    paths = {"nvrtc": "libnvrtc.so.13", "cublasLt": "libcublasLt.so.12"}
    cuda.load_nvidia_dynamic_lib = lambda library: SimpleNamespace(abs_path=paths[library])
    found = doctor(driver=12080, packages=["cupy-cuda12x", "nvidia-cuda-nvrtc"])
    assert found.problems == {
        "nvrtc: libnvrtc.so.13, which is too new for the driver": "pip uninstall nvidia-cuda-nvrtc"
        ' && pip install ".[cuda12]"'
    }


@pytest.mark.parametrize(
    ("module", "package"), [("cupy", "cupy-cuda13x"), ("nvmath.bindings.cublasLt", "nvmath-python")]
)
def test_a_package_that_does_not_import_is_installed_again(doctor, module, package):
    sys.modules[module] = None
    ((said, advised),) = doctor(packages=["cupy-cuda13x", "nvmath-python"]).problems.items()
    assert package in said
    assert advised == f'pip uninstall {package} && pip install ".[cuda13]"'


def test_a_kernel_that_does_not_load_is_a_problem(doctor, cuda):
    cuda.RawModule.side_effect = RuntimeError("CUDA_ERROR_INVALID_IMAGE:\n too new")
    assert list(doctor().problems) == ["Kernels: CUDA_ERROR_INVALID_IMAGE: too new"]


@pytest.mark.parametrize("compiler", ["absent++", "false"])
def test_a_missing_or_broken_compiler_fails_only_the_emulator(doctor, monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    found = doctor()
    ((said, advised),) = found.problems.items()
    assert (said.partition(":")[0], "Install g++ or clang++" in advised) == ("C++ compiler", True)
    assert (found.status, doctor("--backend", "emulated").status) == (0, 1)
    assert found.out.endswith("Back ends that work here: cuda, cpu.\n")


def test_an_absent_extra_is_named_but_is_no_problem(doctor, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    found = doctor()
    assert found.problems == {}
    assert re.search(r'absent +parquet.*\n +Remedy: pip install "gradgate\[parquet]"', found.out)
