"""Machines that lack something or have other cards: what commands say there, `doctor` above all."""

import ctypes
import os
import re
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest

import gradgate.gpu.runtimes
from gradgate.distributed.groups import connect
from gradgate.distributed.ranks import MpiRanks
from gradgate.gpu.runtimes.architectures import COMPILED
from gradgate.gpu.runtimes.base import KernelFault
from gradgate.gpu.sources import KERNELS, Variant
from gradgate.gpu.tensor import INT32
from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.gate.cases import CASES
from gradgate.parity.gate.inventory import variants_within
from gradgate.parity.gate.variants import applies
from gradgate.training.planning.gpus import GPUS

LIBRARIES = (
    *("cupy", "cupy.cuda", "cuda", "cuda.bindings", "cuda.bindings.driver", "cuda.pathfinder"),
    *("nvmath", "nvmath.bindings", "nvmath.bindings.cublasLt"),
)
USERS = ("cuda", "cublas", "tensor_map", "nvrtc", "nccl")
NVRTC_RESULTS = {
    "Version": (12, 8),
    "GetSupportedArchs": ([75, 80, 86, 87, 89, 90, 100, 101, 120],),
    "CreateProgram": ("program",),
    **dict.fromkeys(("GetProgramLogSize", "GetCUBINSize", "GetPTXSize"), (0,)),
    **dict.fromkeys(("CompileProgram", "GetProgramLog", "GetCUBIN", "GetPTX"), ()),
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
        "integrated": 0,
    }
    library.__version__ = "14.2.0"
    for call, results in NVRTC_RESULTS.items():
        getattr(library.nvrtc, f"nvrtc{call}").return_value = (0, *results)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # its kernels are empty
    monkeypatch.delenv("GRADGATE_PORTABLE", raising=False)
    for name in LIBRARIES:
        monkeypatch.setitem(sys.modules, name, library)
    for name in USERS:  # set first, so that the stand-in's users are dropped afterwards
        monkeypatch.setitem(sys.modules, f"gradgate.gpu.runtimes.{name}", None)
        monkeypatch.setattr(gradgate.gpu.runtimes, name, None, raising=False)
        del sys.modules[f"gradgate.gpu.runtimes.{name}"]
        monkeypatch.delattr(gradgate.gpu.runtimes, name)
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


def test_the_switch_makes_any_card_an_a100_with_the_least_shared_memory(cuda, monkeypatch):
    own = gradgate.gpu.runtimes.open_runtime("cuda")
    monkeypatch.setenv("GRADGATE_PORTABLE", "1")
    forced = gradgate.gpu.runtimes.open_runtime("cuda")
    assert (own.device, own.hopper, own.shared_limit) == ("H200", True, 232_448)
    assert (forced.device, forced.hopper) == ("H200 (portable)", False)
    assert (forced.architecture, forced.shared_limit) == (80, 101_376)
    case = CASES["hopper-attention-grouped"]
    assert (applies(case, own, "fast"), applies(case, forced, "fast")) == (True, False)


def test_the_least_shared_memory_leads_to_an_a100s_tiles_and_only_fewer_stages():
    least, a100 = variants_within(99 << 10), variants_within(163 << 10)
    assert least < a100
    assert {(x.file, x.defines[-1]) for x in a100 - least} == {("delta_rule", ("STAGES", 2))}


def preprocessed(cuda, monkeypatch, file, major, portable):
    """What NVRTC is left with of a kernel's source, on a card of that generation."""
    monkeypatch.setenv("GRADGATE_PORTABLE", portable)
    cuda.getDeviceProperties.return_value |= {"major": major}
    gradgate.gpu.runtimes.open_runtime("cuda").load([Variant(file, (("FAST", 1),))])
    source = cuda.nvrtc.nvrtcCreateProgram.call_args.args[0]
    defines = [x for x in cuda.nvrtc.nvrtcCompileProgram.call_args.args[2] if x.startswith(b"-D")]
    own = f"-D__CUDA_ARCH__={major}00", "-D__CUDACC_VER_MAJOR__=13"
    command = ["cc", "-E", "-P", *own, *defines, "-"]
    return subprocess.run(command, input=source, capture_output=True, check=True).stdout


@pytest.mark.parametrize("major", [9, 12])
def test_the_portable_path_is_sm_80s_source(cuda, monkeypatch, tmp_path, major):
    """`make kernels` compares the PTX as well."""
    files = [x.stem for x in KERNELS.glob("*.cu") if not x.stem.startswith(("hopper_", "fp8"))]
    ampere = {file: preprocessed(cuda, monkeypatch, file, 8, "0") for file in files}
    assert [x for x in files if preprocessed(cuda, monkeypatch, x, major, "1") != ampere[x]] == []
    assert b"stmatrix<TRANSPOSE>(" not in ampere["wkv"]
    assert b"stmatrix<TRANSPOSE>(" in preprocessed(cuda, monkeypatch, "wkv", major, "0")


def test_the_forced_limit_counts_static_shared_memory_too(cuda, monkeypatch):
    monkeypatch.setenv("GRADGATE_PORTABLE", "1")
    runtime, variant = gradgate.gpu.runtimes.open_runtime("cuda"), Variant("split", ())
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
        ((9, 0), "0", "hopper_matmul", b"-arch=sm_90a"),
        ((9, 0), "0", "split", b"-arch=sm_90"),
        ((9, 0), "1", "split", b"-arch=sm_90"),
        ((8, 7), "0", "split", b"-arch=sm_87"),
        ((8, 9), "0", "split", b"-arch=sm_89"),
        ((10, 1), "0", "split", b"-arch=sm_101"),
        ((10, 3), "0", "split", b"-arch=sm_100"),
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
        gradgate.gpu.runtimes.open_runtime("cuda").load([Variant(file, ())])
    (call,) = cuda.nvrtc.nvrtcCompileProgram.call_args_list
    assert [option for option in call.args[2] if b"arch" in option] == [target]


@pytest.mark.parametrize("card", [88, 110, 130])
def test_a_tegra_or_a_generation_that_nvrtc_does_not_know_names_the_remedy(cuda, card):
    cuda.getDeviceProperties.return_value |= {"major": card // 10, "minor": card % 10}
    with pytest.raises(GradgateError, match=rf"NVRTC 12.8 is too old for sm_{card}: .* cuda13"):
        gradgate.gpu.runtimes.open_runtime("cuda").load([Variant("split", ())])


def test_every_generation_of_the_named_cards_is_compiled():
    assert {card.architecture // 10 * 10 for card in GPUS.values()} <= set(COMPILED)


class LateStream:
    """It makes its copies only when it is waited for, as CUDA may."""

    def __init__(self):
        self.ptr, self.copies, self.waits = id(self), [], 0
        self.record = self.wait_event = lambda event: None

    def synchronize(self):
        self.waits += 1
        while self.copies:
            ctypes.memmove(*self.copies.pop(0))


@pytest.fixture
def late(cuda):
    """A runtime whose streams are all late, and those streams."""
    streams = {}

    def new_stream(**_):
        stream = LateStream()
        return streams.setdefault(stream.ptr, stream)

    def memory(nbytes):
        return SimpleNamespace(array=(array := np.zeros(nbytes, np.uint8)), ptr=array.ctypes.data)

    cuda.Stream, cuda.Memory = new_stream, memory
    cuda.memcpyAsync = lambda to, source, n, kind, ptr: streams[ptr].copies.append((to, source, n))
    return gradgate.gpu.runtimes.open_runtime("cuda"), streams.values()


@pytest.mark.parametrize("size", [3, 3 << 20])
def test_an_array_may_change_as_soon_as_its_upload_is_queued(late, size):
    runtime, values, tensors = late[0], np.empty(size, INT32), []
    for number in range(3):
        values[:] = number
        tensors.append(runtime.tensor(values, INT32))
    values[:] = -1
    assert [set(np.unique(runtime.download(x))) for x in tensors] == [{0}, {1}, {2}]


def test_waiting_for_one_stream_keeps_the_sources_of_the_other(late):
    runtime, tensor = late[0], late[0].zeros((64,), INT32)
    with runtime.side_stream():
        runtime.upload(tensor, [7] * 64)
    runtime.synchronize()
    reused = [np.full(64, -1, INT32) for _ in range(64)]
    with runtime.side_stream():
        assert (runtime.download(tensor).tolist(), len(reused)) == ([7] * 64, 64)


def test_a_steps_uploads_wait_for_nothing(late):
    runtime, streams = late
    integers = runtime.zeros((3 * 64 * 512,), INT32)
    for _ in range(50):
        for _ in range(8):
            runtime.upload(integers, np.ones(integers.shape, INT32))
        runtime.download(integers[:1])
    assert sum(stream.waits for stream in streams) == 50


@pytest.mark.parametrize(
    ("integrated", "available_gib", "huge_pages", "free_gib"),
    [(0, 110, 0, 3), (1, 110, 0, 108), (1, 1, 0, 0), (1, 20, 51_200, 90)],
)
def test_the_page_cache_is_free_memory_to_an_integrated_gpu(
    cuda, monkeypatch, tmp_path, integrated, available_gib, huge_pages, free_gib
):
    (meminfo := tmp_path / "meminfo").write_text(
        f"MemFree:  3145728 kB\nMemAvailable:  {available_gib << 20} kB\nActive(anon):  5 kB\n"
        f"SwapFree:  16777216 kB\nHugePages_Total:  {huge_pages}\n"
        f"HugePages_Free:  {huge_pages * 9 // 10}\nHugepagesize:  2048 kB\n"
    )
    monkeypatch.setattr("gradgate.gpu.runtimes.unified.MEMINFO", meminfo)
    cuda.getDeviceProperties.return_value |= {"integrated": integrated}
    cuda.memGetInfo.return_value = 3 << 30, 120 << 30
    assert gradgate.gpu.runtimes.open_runtime("cuda").free_bytes() == free_gib << 30


@pytest.mark.parametrize(
    ("other_machine", "other_devices", "isolated"),
    [("a", {"nvidia0"}, True), ("a", {"nvidia1"}, False), ("b", {"nvidia0"}, False)],
)
def test_a_rank_that_sees_one_gpu_takes_it_and_nccl_avoids_those_it_may_not_open(
    cuda, monkeypatch, tmp_path, recwarn, other_machine, other_devices, isolated
):
    """The other rank has a GPU of its own, and `other_devices` are the files that it may open."""
    for name in ("nvidia0", "nvidia1", "nvidiactl"):
        (tmp_path / name).touch()
    monkeypatch.setattr("gradgate.distributed.isolation.DEVICES", tmp_path)
    monkeypatch.setattr(os, "access", lambda path, mode: path.name != "nvidia0")
    monkeypatch.setattr(os, "environ", {"NCCL_CUMEM_HOST_ENABLE": "1"})
    cuda.getDeviceCount.return_value, started_with = 1, {}
    cuda.nccl.get_unique_id = lambda: started_with.update(os.environ)
    runtime = gradgate.gpu.runtimes.open_runtime("cuda", gpu=5)
    assert cuda.Device.call_args_list[0].args == (0,)

    answers = iter(["another bus", frozenset(other_devices)])
    ranks = MagicMock(MpiRanks, rank=0, count=2, machine="a")
    ranks.exchange = lambda own: [own, (other_machine, next(answers))]
    assert (type(connect(ranks, runtime)).__name__, runtime.sharers) == ("NcclGroup", 1)
    added = {"NCCL_P2P_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"} if isolated else {}
    assert started_with == {"NCCL_CUMEM_HOST_ENABLE": "1"} | added
    assert ["--gpus-per-node" in str(x.message) for x in recwarn] == [True] * isolated


def test_a_misspelt_switch_is_refused(cuda, monkeypatch):
    monkeypatch.setenv("GRADGATE_PORTABLE", "yes")
    with pytest.raises(GradgateError, match="GRADGATE_PORTABLE must be one of 0, 1, not 'yes'"):
        gradgate.gpu.runtimes.open_runtime("cuda")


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
        monkeypatch.setattr(
            "gradgate.gpu.runtimes.driver.LIBRARY", fake_driver if driver else "absent.so"
        )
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
    assert "GPU 0: Fake 90, sm_90, 24 GiB" in found.out
    assert found.out.endswith("Back ends that work here: cuda, emulated, cpu.\n")


@pytest.mark.parametrize(
    ("machine", "problem", "remedy"),
    [
        ({"driver": None}, "Driver: absent.so cannot be loaded", "Install NVIDIA's driver"),
        ({"cards": ""}, "GPU: no CUDA-capable device is detected", "CUDA_VISIBLE_DEVICES"),
        (
            {"cards": "075"},
            "GPU 0: Fake 75, sm_75, 24 GiB, older than Ampere",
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
