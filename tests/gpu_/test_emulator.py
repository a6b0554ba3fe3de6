"""The emulator shows what a GPU would not forgive."""

import platform
from dataclasses import replace

import pytest

from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.ops.attention import STAGE_TOKENS, Heads
from gradgate.gpu.ops.reduce_partials import reduce_partials
from gradgate.gpu.runtimes import open_runtime
from gradgate.gpu.runtimes.base import KernelFault
from gradgate.gpu.runtimes.emulated import EmulationError
from gradgate.gpu.sources import Edit
from gradgate.gpu.tensor import FLOAT32
from gradgate.oracle.spec.errors import BackendUnavailableError
from gradgate.parity.gate.cases.single_ops import Replayed
from gradgate.parity.gate.variants import Forced
from gradgate.parity.ops.attention import AttentionCase
from gradgate.parity.ops.cross_entropy import LossCase
from gradgate.parity.ops.nf4_matmul import Nf4MatmulCase
from gradgate.parity.ops.wkv import WkvCase
from gradgate.parity.planted.planting import planted


def test_a_write_past_the_end_is_caught(plant):
    runtime = plant("cross_entropy", "losses[blockIdx.x]", "losses[blockIdx.x + 1]")
    with pytest.raises(KernelFault, match="cross_entropy wrote outside"):
        Replayed(LossCase("loss", B=1, T=1)).run(runtime, "strict")


@pytest.mark.parametrize(("precision", "index"), [("strict", "rows * count"), ("fast", "-1")])
def test_a_read_beside_a_view_is_caught_though_its_value_is_not_used(plant, precision, index):
    stray = f"const volatile float* stray = partial;\n  stray[{index}];"
    runtime = plant("reduce_partials", "sums[warp_index()][", f"{stray}\n  sums[warp_index()][")
    p, middle = Program(runtime, precision), runtime.zeros((6, 4), FLOAT32)[2:4]
    reduce_partials(p, middle, runtime.zeros((4,), FLOAT32), accumulate=False)
    with pytest.raises(EmulationError, match="reduce_partials: an access outside its tensors"):
        run_once(p)


@pytest.mark.parametrize(
    ("file", "old", "new", "fault"),
    [
        ("ptx.cuh", "= 0xffffffff", "= 0xffff", "mask leaves out lanes"),
        ("attention_tiles.cuh", "THREADS = 32 * WARPS", "THREADS = 32 + WARPS", "launch bounds"),
        ("attention_mainloop.cuh", "STAGE_TOKENS < end", "STAGE_TOKENS <= end", "in flight"),
        ("warpgroup.cuh", "!PRODUCER>", "true>", "reallocated the wrong way"),
        ("hopper_ptx.cuh", "emulator::wgmmas().fenced = true;", "", "no fence"),
    ],
)
def test_what_only_a_gpu_would_mind_is_a_fault(file, old, new, fault):
    hopper = file.startswith(("warpgroup", "hopper"))
    case = Forced(Replayed(AttentionCase("one-stage", B=1, T=STAGE_TOKENS)), hopper)
    with (
        planted(Edit(f"kernels/{file}", old, new), "emulated") as runtime,
        pytest.raises(EmulationError, match=fault),
    ):
        case.run(runtime, "fast")


def test_a_warp_operation_that_some_lanes_skip_is_caught(plant):
    runtime = plant(
        "cross_entropy", "  float top =", "  if (threadIdx.x == 3) return;\n  float top ="
    )
    with pytest.raises(EmulationError, match="only some lanes"):
        Replayed(LossCase("loss", B=1, T=1)).run(runtime, "strict")


def test_too_little_shared_memory_is_caught(emulator, monkeypatch):
    monkeypatch.setattr("gradgate.gpu.ops.spans._shared_bytes", lambda p, span, kernel: 1024)
    with pytest.raises(EmulationError, match="shared memory"):
        Replayed(WkvCase("wkv", B=1, T=3)).run(emulator, "fast")
    monkeypatch.undo()
    assert (
        Replayed(WkvCase("wkv", B=1, T=3)).run(emulator, "fast").passed
    )  # the fault left nothing behind


def test_a_guarded_runtime_blames_the_launch_or_the_graph_that_overruns(runtime):
    guarded = open_runtime(runtime.name, guarded=True)
    p, total = Program(guarded, "strict"), guarded.zeros((8,), FLOAT32)
    for width in (9, 8):
        reduce_partials(
            p, guarded.zeros((2, width), FLOAT32), replace(total, shape=(width,)), False
        )
    guarded.load(p.variants)
    overrun, within = p.launches
    assert total.address % 256 == 0
    for run in (lambda: guarded.run(overrun), guarded.capture([overrun])):
        with pytest.raises(KernelFault, match=r"wrote outside a tensor \(9,\)"):
            run()
        guarded.run(within)  # which is not blamed


@pytest.mark.parametrize(
    ("new", "fault"),
    [
        ("row.logits + (1ll << 50)", "outside its tensors"),
        ("row.logits + 4096", "outside its tensors"),
        ("row.logits + 1", "misaligned"),
        ("row.logits + target / (V - stride)", "division by zero"),
    ],
)
def test_a_wild_access_ends_only_the_launch(plant, emulator, new, fault):
    if "division" in fault and platform.machine() != "x86_64":
        pytest.skip("only x86 traps on it")
    case = LossCase("loss", B=1, T=4)
    assert Replayed(case).run(emulator, "strict").passed
    runtime = plant("cross_entropy", "get(row.logits + target)", f"sum(load<4>({new}))")
    for _ in range(2):
        with pytest.raises(EmulationError, match=f"cross_entropy: .*{fault}"):
            Replayed(case).run(runtime, "strict")
    assert Replayed(case).run(emulator, "strict").passed


def test_a_lone_block_gets_both_thread_orders(plant):
    runtime = plant(
        "reduce_partials",
        "  sums[warp_index()][",
        "  *total = threadIdx.x;\n  return;\n  sums[warp_index()][",
    )

    def last_threads(precision, captured):
        p, total = Program(runtime, precision), runtime.zeros((1,), FLOAT32)
        reduce_partials(p, runtime.zeros((512, 1), FLOAT32), total, accumulate=False)
        runtime.load(p.variants)
        run = runtime.capture(p.launches) if captured else lambda: runtime.run(*p.launches)
        return [run() or runtime.download(total)[0] for _ in range(2)]

    assert last_threads("strict", captured=False) == [1023, 0]
    assert last_threads("strict", captured=True) == last_threads("fast", False) == [0, 1023]


def multiply_on_hopper(runtime):
    case = Nf4MatmulCase("packed", B=1, T=3, inputs=64, outputs=8)
    return Forced(Replayed(case), hopper=True).run(runtime, "fast")


def test_a_wait_in_vain_ends_only_the_launch(plant, emulator):
    assert multiply_on_hopper(emulator).passed
    runtime = plant("hopper_nf4_matmul", "pipeline.init(1 + 128)", "pipeline.init(2 + 128)")
    with pytest.raises(EmulationError, match="hopper_nf4_matmul: a barrier is waited for in vain"):
        multiply_on_hopper(runtime)
    assert multiply_on_hopper(emulator).passed


def test_a_copy_that_is_never_waited_for_is_a_fault(plant):
    runtime = plant("hopper_attention", "shared.own.wait_full(done);", "")
    case = AttentionCase("short", B=1, T=3, heads=Heads(N=128))  # which releases k and v last
    with pytest.raises(EmulationError, match="key_gradients: a block ends while its copies"):
        Forced(Replayed(case), hopper=True).run(runtime, "fast")


def test_a_product_that_is_not_waited_for_writes_nothing(plant):
    result = multiply_on_hopper(plant("hopper_nf4_matmul", "wgmma_wait<0>();", ""))
    assert result.culprit.op == "nf4_matmul"
    assert " is 0, expected" in result.failures[-1][1].detail


def test_a_missing_compiler_names_the_remedy(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BackendUnavailableError, match=r"install g\+\+"):
        open_runtime("emulated")


def test_it_works_without_a_writable_cache(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert Replayed(LossCase("loss", B=1, T=4)).run(open_runtime("emulated"), "fast").passed
