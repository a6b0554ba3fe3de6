"""The short gate before training."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController

import gradgate.gpu.blocks.head
import gradgate.gpu.passes
from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.jobs import Job
from gradgate.gpu.model import Model
from gradgate.gpu.runtimes.dry import DryRuntime, no_weights
from gradgate.gpu.weights.frozen import FrozenStore
from gradgate.gpu.weights.quantized import QuantizedMatrices
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.lora import Lora
from gradgate.oracle.spec.optimizers import Muon
from gradgate.parity.bench.workloads import QWEN3_4B
from gradgate.parity.gate import preflight
from gradgate.parity.gate.cases import CASES, LLAMA_QLORA, PACKED, QWEN2, QWEN3_QLORA, RAGGED
from gradgate.parity.gate.cases.large import LargeCase
from gradgate.parity.gate.cases.model import ModelCase
from gradgate.parity.gate.preflight import small_case
from gradgate.parity.gate.variants import forced
from gradgate.parity.gate.whole_model import Problem, check_directions, oracle_values
from gradgate.parity.planted.catalogue import BUGS
from gradgate.parity.planted.planting import planted
from gradgate.parity.samples import as_family, document_positions, random_batch, random_weights

CONFIG = replace(RAGGED, width=64, rwkv_blocks=4)


def pass_unrun(monkeypatch, note):
    """Every case passes, and is noted in the order of the verdicts."""

    def verdict(case, *_):
        note(case)
        return SimpleNamespace(passed=True)

    monkeypatch.setattr(preflight, "run_case", verdict)
    monkeypatch.setattr(preflight, "_begun", lambda case, *_: lambda: verdict(case))


@pytest.fixture(autouse=True)
def no_receipts(monkeypatch, tmp_path):
    monkeypatch.setattr(preflight, "cache_folder", lambda name: tmp_path / name)


@pytest.fixture
def gate(monkeypatch):
    monkeypatch.setattr(preflight, "small_case", lambda *_: CASES["adamw"])

    def ran(runtime, shape=(1, 6), config=CONFIG):
        said = []
        preflight.gate_before_training(runtime, config, "fast", shape, 2, said.append)
        return said[-1] == "The gate passed."

    return ran


@pytest.mark.slow
def test_it_runs_again_for_another_shape_card_or_source(gate, emulator, monkeypatch):
    assert gate(emulator)
    assert not gate(emulator)
    assert gate(emulator, shape=(2, 1))
    monkeypatch.setattr(emulator, "device", "another card")
    assert gate(emulator)
    monkeypatch.setattr(preflight, "source_digest", lambda: "edited")
    assert gate(emulator)


def test_it_runs_again_if_an_algorithm_that_passed_is_no_longer_chosen(gate, emulator, monkeypatch):
    kept = {"a product": 2}
    monkeypatch.setattr(emulator, "choices", dict(kept))
    monkeypatch.setattr(preflight, "cached_choice", kept.get)
    assert gate(emulator)
    assert not gate(emulator)
    kept.clear()
    assert gate(emulator)


def test_blas_has_one_thread_in_the_gate_and_all_again_after_it(gate, emulator, monkeypatch):
    blas, during = ThreadpoolController().select(user_api="blas"), set()
    if not blas.info():
        pytest.skip("this BLAS has no threads to set")

    def threads():
        return max(library["num_threads"] for library in blas.info())

    pass_unrun(monkeypatch, lambda case: during.add(threads()))
    with blas.limit(limits=2):
        assert gate(emulator)
        assert (during, threads()) == ({1}, 2)


def test_a_failure_stops_training_and_is_not_remembered(gate, plant):
    runtime = plant("gated_wkv", "keys.rate - d.a()", "keys.rate + d.a()")
    for _ in range(2):
        with pytest.raises(GradgateError, match=r"was trained: op gated_wkv_backward\.draw_k"):
            gate(runtime)


@pytest.mark.parametrize("shape", [(1, 1), (1, 2), (1, 17), (3, 22)])
@pytest.mark.parametrize("config", [QWEN2, QWEN3_QLORA, replace(LLAMA_QLORA, layers=5)])
def test_a_transformer_passes_at_any_shape(gate, runtime, config, shape):
    assert gate(runtime, shape, config)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("nf4", "if (ratio > (", "if (ratio < (", "nf4_encode.packed"),
        # Right for each of the 75 tokens, but not for the 100 rows that the head picks from.
        ("embedding", "table + id * C + c));", "table + id % 75 * C + c));", "embedding_forward"),
    ],
)
def test_it_checks_the_loading_and_the_picking_of_rows(gate, plant, file, old, new, named):
    with pytest.raises(GradgateError, match=named):
        gate(plant(file, old, new), (5, 20), LLAMA_QLORA)


def test_it_checks_the_head_on_all_rows_and_on_some(gate, emulator, monkeypatch):
    heights, loss = set(), gradgate.gpu.blocks.head.cross_entropy

    def noted(p, logits, *rest):
        heights.add(logits.shape[0])
        return loss(p, logits, *rest)

    monkeypatch.setattr("gradgate.gpu.blocks.head.cross_entropy", noted)
    assert gate(emulator, (2, 32), LLAMA_QLORA)
    assert heights == {64, 48}


@pytest.mark.parametrize("recompute", [0, 1, True])
@pytest.mark.parametrize("config", [replace(CONFIG, width=128), replace(QWEN3_QLORA, layers=4)])
def test_it_launches_what_the_run_does_however_much_is_recomputed(
    emulator, rng, monkeypatch, config, recompute
):
    def forms(config, recompute):
        weights = random_weights(rng, config)
        engine = KernelEngine(emulator, config, weights, "fast", recompute=recompute)
        return {call.form for call in engine.record(Job((1, 6), "gradients")).program.calls}

    cases = []
    pass_unrun(monkeypatch, cases.append)
    preflight.gate_before_training(emulator, config, "fast", (1, 6), 1, print, recompute)
    assert forms(config, recompute) <= forms(cases[-1].config, cases[-1].recompute)
    for case in cases:
        kinds = case.recompute > 0, case.recompute < case.config.layer_count
        assert kinds == (recompute > 0, recompute is not True)


def test_it_checks_other_shapes_if_they_take_other_kernels(emulator, monkeypatch):
    monkeypatch.setattr("gradgate.gpu.ops.nf4_matmul.MOST_ROWS", 4)
    config = replace(LLAMA_QLORA, width=64, layers=1)
    for shortest in (4, 5):
        case = LargeCase("short", config, B=1, T=8, other_shapes=((1, 6), (1, shortest)))
        result = case.run(emulator, "fast")
        assert result.passed
        assert any("nf4_matmul" in check.name for _, check in result.checks) == (shortest == 4)


@pytest.mark.parametrize("precision", ["strict", "fast"])
def test_a_large_lora_scale_raises_no_alarm(emulator, precision):
    config = replace(LLAMA_QLORA, lora=Lora(rank=2, alpha=512))
    result = LargeCase("scaled", config, B=2, T=20, picks=True).run(emulator, precision)
    assert result.passed
    assert max(check.bound for _, check in result.checks) < 0.03


@pytest.mark.parametrize("family", ["gemma4_text", "gemma4_unified_text"])
def test_unscaled_scores_of_large_heads_leave_the_small_model_tight_bounds(rng, family):
    sizes = {"heads": 2, "kv_heads": 1, "head_size": 256, "global_head_size": 512}
    config = preflight.small_case_like(as_family(QWEN2, family, **sizes)).config
    batch = random_batch(rng, config.vocab_size, document_positions(1, 35))
    problem = Problem(config, random_weights(rng, config), [batch], False, (), ())
    checks = check_directions(problem, oracle_values(problem)[2])
    assert max(check.bound for check in checks) < 0.05


def picks_the_wrong_rows(monkeypatch):
    def rolled(targets, pick=gradgate.gpu.passes.pick_trained):
        targets, *picks = pick(targets)
        return [targets, np.roll(picks[0], 1), picks[1]] if picks else [targets]

    monkeypatch.setattr("gradgate.gpu.passes.pick_trained", rolled)


def recomputes_from_another_input(monkeypatch):
    def backward(self, dy, right=Model.backward):
        first, last = (self._layers[i]._runs[0][0] for i in (0, -1))
        first.x, last.x = last.x, first.x
        right(self, dy)

    monkeypatch.setattr(Model, "backward", backward)


def drops_frozen_biases(monkeypatch):
    def joined(self, p, names, right=FrozenStore.joined):
        x = right(self, p, names)
        return p.runtime.zeros(x.shape, x.dtype) if names[0].endswith("bias") else x

    monkeypatch.setattr(FrozenStore, "joined", joined)


def uploads_4_bits_backwards(monkeypatch):
    def upload(self, name, matrix, right=QuantizedMatrices.upload):
        right(self, name, replace(matrix, packed=matrix.packed[::-1]))

    monkeypatch.setattr(QuantizedMatrices, "upload", upload)


@pytest.mark.slow
@pytest.mark.usefixtures("first_step_only")
@pytest.mark.parametrize(
    ("bug", "config"),
    [
        (picks_the_wrong_rows, CONFIG),
        (picks_the_wrong_rows, replace(QWEN3_4B, lora=Lora(), quantize="nf4")),
        (recomputes_from_another_input, QWEN2),
        (drops_frozen_biases, replace(QWEN2, lora=Lora())),
        (uploads_4_bits_backwards, LLAMA_QLORA),
    ],
)
def test_it_sees_the_wiring_of_this_run(emulator, monkeypatch, bug, config):
    # The sampled check has no say here, and at real widths it takes the emulator many minutes.
    monkeypatch.setattr(preflight, "_begun", lambda *arguments: pytest.fail)
    bug(monkeypatch)
    with pytest.raises(GradgateError, match=r"failed on (a small model|rwkvx-ragged)"):
        preflight.gate_before_training(emulator, config, "strict", (1, 6), 1, print, recompute=True)


@pytest.mark.slow
@pytest.mark.parametrize("config", [CONFIG, replace(QWEN3_4B, lora=Lora(), quantize="nf4")])
def test_the_small_cases_pass(runtime, config):
    case = preflight.small_case(config.shallow(), recompute=False)
    assert case.run(runtime, "fast").failures == []


@pytest.mark.slow
def test_it_checks_the_runs_optimiser():
    with (
        planted(BUGS["muon-scaled-by-the-short-side"].edit, "emulated") as runtime,
        pytest.raises(GradgateError, match=r"small model like this run's.* trained: muon "),
    ):
        preflight.gate_before_training(runtime, PACKED, "strict", (1, 6), 1, print, optimizer=Muon)


QLORA_4B = replace(QWEN3_4B, layers=2, lora=Lora(rank=16), quantize="nf4")


def wired_like(step, runtime, precision):
    shapes = (step.B, step.T), *step.other_shapes
    return preflight.cases_wired_like(step, step.dry_programs(runtime, precision, shapes))


def ops_of(runtime, config, B, T):
    engine = KernelEngine(DryRuntime(runtime), config, no_weights(config), "fast")
    calls = engine.record(Job((B, T), "gradients")).program.calls
    return [call.name for call in calls if call.phase != "head"]


@pytest.mark.parametrize(
    ("config", "hopper", "lengths"),
    [
        (QLORA_4B, True, (8192, 64)),
        (QLORA_4B, False, (64,)),
        (replace(QLORA_4B, quantize=None, lora=Lora(rank=128)), True, (8192,)),
        (replace(QLORA_4B, quantize=None, lora=None), True, (8192,)),
    ],
)
def test_a_small_model_takes_the_same_ops_as_the_run(emulator, config, hopper, lengths):
    with forced(emulator, hopper, processors=132):
        step = LargeCase("step", config, B=1, T=lengths[0], other_shapes=((1, lengths[-1]),))
        cases = wired_like(step, emulator, "fast")
        for case, T in zip(cases, lengths, strict=True):
            small, real = getattr(case, "case", case), ops_of(emulator, config, 1, T)
            with forced(emulator, hopper, getattr(case, "processors", 132)):
                assert ops_of(emulator, small.config, small.B, small.T) == real


def test_hoppers_products_are_gated_where_only_a_middle_shape_takes_them(emulator):
    config = replace(QLORA_4B, quantize=None, layers=1)
    with forced(emulator, True, processors=1320):
        step = LargeCase("step", config, B=1, T=2304, other_shapes=((1, 64),))
        assert wired_like(step, emulator, "fast") == []
        step = replace(step, other_shapes=((1, 64), (1, 2048)))
        assert len(wired_like(step, emulator, "fast")) == 1


@pytest.mark.parametrize(("T", "small_models"), [(128, 1), (512, 2)])
def test_decoded_matrices_get_a_small_model_only_if_the_run_has_any(
    emulator, monkeypatch, tmp_path, T, small_models
):
    ran = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(emulator, "load", lambda variants: None)
    pass_unrun(monkeypatch, ran.append)
    preflight.gate_before_training(emulator, QLORA_4B, "strict", (1, T), 1, print, False, [(1, 64)])
    assert [type(case) for case in ran] == [ModelCase] * small_models + [LargeCase]
    assert ran[-2].name.endswith("on 4 bits")


def test_a_run_on_plain_products_needs_no_other_small_model(emulator):
    step = LargeCase("step", QLORA_4B, B=1, T=8192)
    assert wired_like(step, emulator, "fast") == []


@pytest.mark.usefixtures("first_step_only")
@pytest.mark.parametrize(
    ("bug", "quantize", "case"),
    [
        ("folded-swiglu-backward-without-adapter", None, "on Hopper's matmuls"),
        ("packed-backward-without-adapter", "nf4", "on 4 bits"),
    ],
)
def test_it_sees_the_wiring_of_the_other_products(gate, monkeypatch, bug, quantize, case):
    def shorter(*arguments, small=small_case):
        return replace(small(*arguments), B=1, T=5, ignored=0, micro_batches=1)

    def only_these(*arguments, cases=preflight.cases_wired_like):
        with monkeypatch.context() as patch:
            patch.setattr(preflight, "small_case", shorter)
            return cases(*arguments)

    monkeypatch.setattr(preflight, "cases_wired_like", only_these)
    with (
        planted(BUGS[bug].edit, "emulated") as runtime,
        forced(runtime, hopper=not quantize),
        pytest.raises(GradgateError, match=f"failed on a small model like this run's, {case}"),
    ):
        gate(runtime, config=replace(PACKED, quantize=quantize))


def test_the_digest_covers_the_kernels_the_oracle_and_the_gate(monkeypatch):
    monkeypatch.setattr(preflight, "digest", lambda *texts: set(texts))
    root = Path(__file__).parents[2]
    files = ("gpu/kernels/scale.cu", "oracle/ops/scale.py", "parity/ops/scale.py")
    assert {(root / file).read_text("utf-8") for file in files} <= preflight.source_digest()
