"""The catalogue of planted bugs and its runner. `make planted` runs the bugs themselves."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import pytest
from rich.console import Console

from gradgate.gpu.sources import KERNELS, Edit, signatures
from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity import ops
from gradgate.parity.gate.cases import CASES
from gradgate.parity.gate.preflight import step_variants
from gradgate.parity.gate.variants import Forced, InFp8, forced
from gradgate.parity.ops import REFERENCES
from gradgate.parity.planted import run_planted
from gradgate.parity.planted.catalogue import BUGS
from gradgate.parity.planted.planting import check_applies, planted
from gradgate.parity.planted.report import PlantedReport
from gradgate.parity.planted.run import home_of, try_bugs
from gradgate.parity.planted.trial import Outcome, Status, control, trial
from gradgate.parity.spec.bug import Kind

GAIN = BUGS["rope-gain"]


def console():
    return Console(file=io.StringIO(), width=100)


def edited(old, new, **changes):
    return replace(GAIN, edit=Edit("kernels/rope_table.cu", old, new), **changes)


def test_every_edit_applies_and_names_a_case_and_an_op_or_a_check():
    assert len(BUGS) == len({bug.edit for bug in BUGS.values()})
    for bug in BUGS.values():
        check_applies(bug.edit)
        assert bug.case in CASES, bug.name
        assert bug.op in REFERENCES if bug.op else bug.check, bug.name


def test_every_kernel_header_and_kind_has_a_bug_that_the_emulator_runs():
    bugs = [bug for bug in BUGS.values() if not bug.needs_gpu]
    kernels = {kernel for file in KERNELS.glob("*.cu") for kernel in signatures(file.stem)}
    assert len(kernels) == sum(file.read_text().count("__global__") for file in KERNELS.iterdir())
    assert kernels <= {bug.kernel for bug in bugs}
    assert set(KERNELS.iterdir()) <= {bug.edit.path for bug in bugs}
    assert {bug.kind for bug in bugs} == set(Kind)


# Without these the emulator runs just the same. docs/gate.md says why.
UNSEEN_BARRIERS = dict.fromkeys(
    ("hopper_ptx.cuh", "hopper_attention.cuh", "hopper_epilogue.cuh", "hopper_fp8_matmul.cu"), 1
)


@pytest.mark.parametrize("barrier", ["__sync", "chunk.sync()"])
def test_every_barrier_is_removed_by_some_bug(barrier):
    for file in KERNELS.iterdir():
        edits = [bug.edit for bug in BUGS.values() if bug.edit.path == file]
        removed = sum(edit.old.count(barrier) - edit.new.count(barrier) for edit in edits)
        unseen = UNSEEN_BARRIERS.get(file.name, 0) if barrier == "__sync" else 0
        assert removed + unseen == file.read_text().count(barrier), file.name


def test_on_an_h200_each_case_launches_the_kernel_that_its_bugs_edit(emulator, monkeypatch):
    monkeypatch.setattr(emulator, "load", lambda variants: None)

    @cache
    def launched(case, precision):
        if isinstance(case, Forced):
            with forced(emulator, case.hopper, case.processors):
                return launched.__wrapped__(case.case, precision)
        if isinstance(case, InFp8):
            return launched.__wrapped__(case.case, "fp8")
        return {v for p in case.case.programs(emulator, precision) for v in p.variants}

    checked, of_single_ops = 0, {case.name for case in ops.CASES}
    for bug in BUGS.values():
        case = CASES[bug.case]
        if bug.edit.path.suffix == ".py" or home_of(bug, "cuda", 90) != "cuda":
            continue
        for precision in bug.precisions:
            with forced(emulator, hopper=True, processors=132):
                if bug.case in of_single_ops:
                    variants = launched(case, precision)
                elif not (variants := step_variants(emulator, case, precision)):
                    continue
            assert any(v.source(bug.edit) != v.source() for v in variants), bug.name
            checked += 1
    assert checked > 50


@pytest.mark.parametrize(
    ("name", "homes"),
    [
        ("product-adds-nothing", ["emulated", "emulated", "cuda", "emulated"]),
        ("product-slot-released", ["emulated"] * 4),
        ("nf4-sum-misses-last-part", ["emulated", "cuda", "cuda", "cuda"]),
        ("ptx-multicast-first-rows", ["", "", "cuda", ""]),
        ("stmatrix-quarters-exchanged", ["", "", "cuda", "cuda"]),
        ("fp8-signed-amax", ["emulated", "cuda", "cuda", "cuda"]),
    ],
)
def test_a_bug_runs_on_a_card_only_if_that_has_its_kernel_and_is_safe(name, homes):
    cards = ("emulated", 80), ("cuda", 89), ("cuda", 90), ("cuda", 120)
    assert [home_of(BUGS[name], *card) for card in cards] == homes


def test_a_card_without_fp8_leaves_its_bugs_to_the_emulator():
    assert home_of(BUGS["fp8-signed-amax"], "cuda", 80) == "emulated"
    assert home_of(BUGS["ptx-codes-exchanged"], "cuda", 80) == ""


def test_a_case_is_not_tried_where_it_does_not_apply():
    assert "does not run in strict" in control("hopper-products", "strict", "emulated")
    misplaced = replace(GAIN, case="hopper-products", precisions=("strict",))
    assert trial(misplaced, "emulated", ()).status == Status.ERROR
    harmless = edited("gain * sin(angle)", "sin(angle) * gain")
    assert trial(harmless, "emulated", ["hopper-products"]).status == Status.SURVIVED


def test_only_a_failure_that_names_the_right_op_is_a_catch():
    expected = [
        (GAIN, Status.CAUGHT, "rope_table is the first op"),
        (replace(GAIN, case="nf4"), Status.CAUGHT, "rope_table is the first op"),
        (edited("gain * sin(angle)", "sin(angle) * gain"), Status.SURVIVED, "Every case passes"),
        (replace(GAIN, op="matmul"), Status.MISNAMED, "Expected matmul"),
        (replace(GAIN, op="", check="rope_table.out"), Status.MISNAMED, "Expected no op"),
        (replace(GAIN, check="graph loss"), Status.MISNAMED, "Expected graph loss"),
        (replace(GAIN, only="cosine"), Status.MISNAMED, "Expected only cosine"),
        (edited("gain / sin", "sin"), Status.ERROR, "stands 0 times"),
        (edited("gain * ", ""), Status.ERROR, "stands 2 times"),
        (edited("gain * sin", "gain * sine"), Status.ERROR, "did not compile"),
        (edited("i < pairs", "i <= pairs"), Status.ERROR, "never runs on a GPU"),
        (replace(GAIN, edit=Edit("ops/pad.py", "= 256", "= 32")), Status.ERROR, "0 functions"),
        (edited("gain / sin", "sin", needs_gpu=True), Status.ERROR, "stands 0 times"),
        (replace(GAIN, needs_gpu=True), Status.NEEDS_GPU, ""),
    ]
    outcomes = try_bugs([bug for bug, _, _ in expected], "emulated", console(), ["rope-far"])
    for outcome, (_, status, detail) in zip(outcomes, expected, strict=True):
        assert outcome.status == status and detail in outcome.detail, outcome
        report = PlantedReport("emulated", "", "", [outcomes[0], outcome])
        assert report.passed == (status in (Status.CAUGHT, Status.NEEDS_GPU))
    assert outcomes[1].caught_by == "rope-far, strict"
    assert not PlantedReport("emulated", "", "", [Outcome(GAIN, Status.NEEDS_GPU)]).passed


def test_a_case_that_fails_without_the_bug_catches_nothing(monkeypatch):
    monkeypatch.setattr("gradgate.parity.planted.run._workers", lambda: ThreadPoolExecutor(1))
    monkeypatch.setattr("gradgate.parity.compare.bounds.GATE", 0)
    (outcome,) = try_bugs([GAIN], "emulated", console())
    assert outcome.status == Status.ERROR and "without a bug" in outcome.detail


def test_a_bug_in_code_for_newer_cards_is_not_run_on_older_ones():
    (outcome,) = try_bugs([BUGS["stmatrix-quarters-exchanged"]], "cuda", console(), architecture=89)
    assert outcome.status == Status.NEEDS_GPU


def test_the_report(runtime):
    shown = console()
    report = run_planted(runtime.name, shown, ["rope-gain", "strips-barrier", "ptx-rounds-to-zero"])
    data = json.loads(json.dumps(report.as_json()))
    assert (data["backend"], data["device"], data["passed"]) == (runtime.name, runtime.device, True)
    assert [(bug["status"], bug["backend"], bug["named"]) for bug in data["bugs"]] == [
        ("caught", runtime.name, "rope_table"),
        ("caught", "emulated", "norm_shift_backward"),
        ("caught", "cuda", "swiglu_forward")
        if runtime.name == "cuda"
        else ("needs a GPU", None, None),
    ]
    assert "rope-far, fast" in shown.file.getvalue()


@pytest.mark.parametrize("name", ["rope-gain", "yarn-always-truncated"])
def test_a_bug_leaves_nothing_behind(name, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for edit in (BUGS[name].edit, None):
        with planted(edit, "emulated") as runtime:
            assert CASES["rope-far"].run(runtime, "fast").passed == (edit is None)
    assert len(list(tmp_path.rglob("*.so"))) == 1


@pytest.mark.parametrize(
    ("name", "message"), [("rope-gian", "nearest are rope-gain"), ("ptx-half-a-copy", "on a GPU")]
)
def test_a_bug_that_cannot_be_run_is_refused(name, message):
    with pytest.raises(GradgateError, match=message):
        run_planted("emulated", console(), [name])
