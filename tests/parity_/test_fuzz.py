"""The fuzzer: a short seeded run, and that each of its checks can fail."""

import math
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
from rich.console import Console

from gradgate.gpu.launches import KernelLaunch
from gradgate.gpu.sources import Edit
from gradgate.oracle.ops import swiglu
from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.compare import bounds, kinds
from gradgate.parity.compare.metric import Check
from gradgate.parity.fuzz import search
from gradgate.parity.fuzz.report import FuzzReport, Tally
from gradgate.parity.fuzz.search import ROUNDS, Search
from gradgate.parity.fuzz.subjects import (
    ONLY_ON_HOPPER,
    SUBJECTS,
    THRICE_AS_OFTEN,
    run_trial,
    subjects_for,
)
from gradgate.parity.gate.conditioning import excuse
from gradgate.parity.gate.replay import Replay
from gradgate.parity.gate.snapshot import is_real
from gradgate.parity.gate.variants import can_run_hopper, forced
from gradgate.parity.ops import REFERENCES
from gradgate.parity.ops import SUBJECTS as OPS
from gradgate.parity.planted.catalogue import BUGS
from gradgate.parity.planted.planting import planted
from gradgate.parity.replaying import replay_cases
from gradgate.parity.spec.differences import check_slopes
from tests.parity_.trials import drawn, drawn_whole, misses, simplest


def fuzz(runtime, subjects, cases, seed=0):
    return Search(runtime, subjects, lambda trial: "kept.h5", seed).run(cases=cases)


@pytest.mark.slow
def test_a_short_run_passes_and_reaches_every_subject_and_op(runtime, monkeypatch):
    ops = set()

    def noting_ops(runtime, trial):
        result = run_trial(runtime, trial)
        ops.update(check.name.partition(".")[0] for check in result.groups.get(kinds.OPS, ()))
        return result

    monkeypatch.setattr(search, "run_trial", noting_ops)
    subjects = subjects_for(runtime)
    report = fuzz(runtime, subjects, ROUNDS[0] * (len(subjects) + 2 * len(THRICE_AS_OFTEN)))
    assert [(str(x.trial), x.result.failures) for x in report.failures] == []
    assert report.passed, str(report)
    assert all(tally.cases for tally in report.tallies.values())
    hoppers = {op for op, x in REFERENCES.items() if ".hopper_" in x.function.__module__}
    assert ops == set(REFERENCES) - (set() if can_run_hopper(runtime, "fast") else hoppers)


@pytest.mark.parametrize("subject", OPS)
def test_each_backward_reference_is_held_to_finite_differences(emulator, monkeypatch, subject):
    op = OPS[subject]
    monkeypatch.setattr(emulator, "load", lambda variants: None)
    x = drawn(subject, 0).inputs
    with forced(emulator, hopper=op.hopper == "only"):
        calls = [call.name for p in op.programs(emulator, "fast", x) for call in p.calls]
    checks = op.differences({n: a.astype(float) if is_real(a) else a for n, a in x.items()})
    assert checks or not any(name.endswith("_backward") for name in calls)
    assert [check for check in checks if not check.passed] == []


def launched(runtime, trial, monkeypatch):
    """The launches of the trial's first step. None is compiled or run."""

    class RecordedError(Exception):
        pass

    def stop(replay, program):
        if program.phase != "loading":
            raise RecordedError(program.launches)

    with monkeypatch.context() as patch, pytest.raises(RecordedError) as recorded:
        patch.setattr(runtime, "load", lambda variants: None)
        patch.setattr(runtime, "run", lambda launch: None)
        patch.setattr(Replay, "__call__", stop)
        run_trial(runtime, trial)
    return [x for x in recorded.value.args[0] if isinstance(x, KernelLaunch)]


@pytest.mark.parametrize("subject", ["attention", "hopper-attention", "nf4-matmul"])
def test_a_trial_takes_the_same_kernels_and_grids_on_any_card(emulator, monkeypatch, subject):
    kinds_seen = set()
    for trial in (drawn_whole(subject, seed) for seed in range(12)):
        here = launched(emulator, trial, monkeypatch)
        with forced(emulator, hopper=True, processors=132):
            assert [x.form for x in launched(emulator, trial, monkeypatch)] == [
                x.form for x in here
            ]
        assert here[0].variant.needs_hopper == trial.hopper
        kinds_seen.add(trial.hopper)
    assert len(kinds_seen) == 1 + (subject == "nf4-matmul")


def test_models_draw_every_kind_of_product_and_attention(emulator, monkeypatch):
    trials = (drawn_whole("lora", seed) for seed in range(60))
    names = {x.name for trial in trials for x in launched(emulator, trial, monkeypatch)}
    kernels = {"attention_forward", "nf4_matmul"}
    assert names >= {"hopper_matmul", *kernels, *(f"hopper_{name}" for name in kernels)}


def test_hoppers_attention_gets_long_rows_at_each_head_size():
    inputs = (drawn_whole("hopper-attention", seed).inputs for seed in range(20))
    assert {x["N"] for x in inputs if x["positions"].max() >= 3 * 128} == {64, 96, 128}


def test_another_card_gets_only_the_portable_kernels():
    card = SimpleNamespace(name="cuda", architecture=120, device="another card", processors=8)
    card.has_fp8 = True
    assert set(SUBJECTS) - set(subjects_for(card)) == set(ONLY_ON_HOPPER)
    assert not any(drawn_whole("nf4-matmul", seed, has_hopper=False).hopper for seed in range(12))
    with pytest.raises(GradgateError, match="another card cannot run; use --backend emulated"):
        subjects_for(card, ["adapted-matmul"])
    with pytest.raises(GradgateError, match="another card cannot run; use --backend emulated"):
        replay_cases(card, {"kept.h5": drawn_whole("matmul-swiglu", 0)}, Console(quiet=True))


@pytest.mark.parametrize(
    ("subject", "bug"),
    [("rms-norm", "rms-y-without-weight"), ("swiglu", "swiglu-y-from-gradients")],
)
def test_an_output_that_is_written_again_is_fuzzed(subject, bug):
    with planted(BUGS[bug].edit, "emulated") as runtime:
        found = {name for seed in range(4) for name in misses(runtime, drawn(subject, seed))}
    assert found == {f"op {BUGS[bug].only}"}


def test_a_seed_fixes_the_cases_whatever_numbers_the_sources_hold(emulator, monkeypatch, tmp_path):
    def cases(seed):
        seen = []
        monkeypatch.setattr(
            search, "run_trial", lambda r, t: seen.append(t.fingerprint) or run_trial(r, t)
        )
        fuzz(emulator, ["sum-strips", "window"], 20, seed)
        return seen

    first = cases(1)
    assert len(set(first)) == 20
    (tmp_path / "many_numbers.py").write_text(f"NUMBERS = {list(range(100, 600))}")
    monkeypatch.syspath_prepend(tmp_path)
    import_module("many_numbers")
    assert first == cases(1) != cases(2)


def test_a_failure_shrinks_and_the_other_subjects_go_on():
    edit = Edit("kernels/reduce_partials.cu", "< rows ?", "< min(rows, 20) ?")
    with planted(edit, "emulated") as runtime:
        report = fuzz(runtime, ["sum-strips", "window"], 20)
    (failure,) = report.failures
    assert failure.trial.inputs["partial"].shape == (21, 1)
    assert (report.passed, report.cases, failure.file) == (False, 20, "kept.h5")


def test_an_exception_is_a_failure(emulator, monkeypatch):
    monkeypatch.setattr(search, "run_trial", lambda runtime, trial: 1 / 0)
    (failure,) = fuzz(emulator, ["window"], 5).failures
    assert "ZeroDivisionError" in failure.result.failures[0][1].detail


def test_ctrl_c_keeps_the_report(emulator):
    def interrupt(counts):
        if counts.startswith("2 cases"):
            raise KeyboardInterrupt

    assert Search(emulator, ["window"], str, progress=interrupt).run().cases == 2


@pytest.mark.parametrize(
    ("subject", "edit"),
    [
        ("future", BUGS["attention-sees-next"].edit),
        ("other-rows", BUGS["shift-across-documents"].edit),
        ("packing", BUGS["wkv-state-across-documents"].edit),
        ("segments", BUGS["wkv-initial-state"].edit),
        ("micro-batches", BUGS["micro-batch-overwritten"].edit),
        ("everything-selected", BUGS["moba-block-misses-a-key"].edit),
        ("zero-adapter", Edit("kernels/pad.cu", "inside ? scale *", "inside ? scale +")),
    ],
)
def test_each_property_fails_on_a_bug_that_breaks_it(subject, edit):
    with planted(edit, "emulated") as runtime:
        results = (run_trial(runtime, drawn(subject, seed)) for seed in range(12))
        failed = next(result for result in results if not result.passed)
    assert list(failed.groups) == [kinds.PROPERTY]


def test_finite_differences_see_a_slope_that_is_slightly_off(rng):
    x = {"x": rng.normal(size=9) * 1e-9, "y": rng.normal(size=9) * 1e9}
    grads = {"x": x["y"], "y": x["x"] * (1 + 1e-4)}
    checks = check_slopes(lambda x: x["x"] * x["y"], x, grads)
    assert [(check.name, check.passed) for check in checks] == [("dx", True), ("dy", False)]


@pytest.mark.parametrize(
    "subject", ["swiglu", "matmul-swiglu", pytest.param("transformer", marks=pytest.mark.slow)]
)
def test_a_wrong_oracle_fails_the_finite_differences(emulator, monkeypatch, subject):
    def doubled(dy, gate, up, activation):
        return dy * up, dy * gate

    monkeypatch.setattr(swiglu.swiglu_backward, "__code__", doubled.__code__)
    trial = drawn(subject, 0, "fast" if subject in ONLY_ON_HOPPER else "strict")
    assert any(name.startswith(kinds.DIFFERENCES) for name in misses(emulator, trial))


def test_an_input_that_cancels_is_excused_and_says_why(emulator):
    partial = np.float32([[1e8], [1], [-1e8]] * 11)
    result = run_trial(emulator, simplest("sum-strips", partial=partial))
    (check,) = result.groups[kinds.EXCUSED]
    assert result.passed and "the rounded oracle misses 1.0e-03 too" in check.detail


@pytest.mark.parametrize(
    ("error", "own", "is_excused", "draws"),
    [
        (2e-3, lambda draw: 1e-3, True, 1),
        (2e-3, lambda draw: 1e-6, False, bounds.EXCUSE_DRAWS),
        (1.0, lambda draw: 1e-2, False, bounds.EXCUSE_DRAWS),  # both miss, but not alike
        (2e-3, lambda draw: 9e-4, False, bounds.NEAR_MISS_DRAWS),
        (2e-3, lambda draw: 9e-4 if draw < 99 else 1e-3, True, 100),
        (2e-3, lambda draw: math.inf, False, bounds.NEAR_MISS_DRAWS),
        (math.nan, lambda draw: 1.0, False, 0),
    ],
)
def test_only_a_like_miss_of_the_rounded_oracle_excuses(error, own, is_excused, draws):
    check, asked = Check("dx", error, 1e-3, ""), []

    def rounded_oracle(draw):
        asked.append(draw)
        return [replace(check, error=own(draw)), Check("another", error, 1e-3, "")]

    failed, excused = excuse([check], rounded_oracle)
    assert (len(failed), len(excused), len(asked)) == (not is_excused, is_excused, draws)


@pytest.mark.parametrize(
    ("cases", "excused", "passes"), [(9, 1, True), (200, 10, True), (200, 11, False), (0, 0, False)]
)
def test_a_run_needs_cases_and_few_excuses(emulator, cases, excused, passes):
    assert FuzzReport(emulator, 0, {"wkv": Tally(cases, [""] * excused)}).passed == passes
