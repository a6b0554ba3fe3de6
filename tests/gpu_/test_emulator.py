"""The emulator shows what a GPU would not forgive."""

import pytest

from gpu.runtimes import open_runtime
from gpu.runtimes.base import KernelFault
from gpu.runtimes.emulated import EmulationError
from oracle.spec.errors import BackendUnavailableError
from parity.cases import CASES
from parity.op_cases import LossCase, WkvCase


def test_a_write_past_the_end_is_caught(plant):
    runtime = plant("cross_entropy", "start < stride;", "start <= stride;")
    with pytest.raises(KernelFault, match="cross_entropy wrote outside"):
        LossCase("loss", B=1, T=1).run(runtime, "strict")


def test_a_warp_operation_that_some_lanes_skip_is_caught(plant):
    runtime = plant(
        "cross_entropy", "  float top =", "  if (threadIdx.x == 3) return;\n  float top ="
    )
    with pytest.raises(EmulationError, match="only some lanes"):
        LossCase("loss", B=1, T=1).run(runtime, "strict")


def test_too_little_shared_memory_is_caught(emulator, monkeypatch):
    monkeypatch.setattr("gpu.ops.wkv._shared_bytes", lambda p: 1024)
    with pytest.raises(EmulationError, match="shared memory"):
        WkvCase("wkv", B=1, T=3).run(emulator, "fast")
    monkeypatch.undo()
    assert WkvCase("wkv", B=1, T=3).run(emulator, "fast").passed  # the fault left nothing behind


@pytest.mark.parametrize(
    "missing",
    [
        "    __syncthreads();\n    if (__ballot_sync(ALL_LANES, wanted))",
        "    wait_for_copies();\n    __syncthreads();\n    if (__ballot_sync(ALL_LANES, wanted))",
    ],
    ids=["barrier", "wait"],
)
def test_a_missing_wait_gives_a_wrong_result(plant, missing):
    runtime = plant("attention", missing, missing.partition("\n")[2])
    assert not CASES["attention-sharp"].run(runtime, "fast").passed


def test_a_missing_compiler_names_the_remedy(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BackendUnavailableError, match=r"install g\+\+"):
        open_runtime("emulated")


def test_it_works_without_a_writable_cache(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert LossCase("loss", B=1, T=4).run(open_runtime("emulated"), "fast").passed
