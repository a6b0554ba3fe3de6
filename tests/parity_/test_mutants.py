"""The mutator, and the runs of the gate on its mutants. `make mutants` runs a real sample."""

import io
import os
import signal
from collections import Counter

import pytest
from rich.console import Console

from gradgate.gpu.runtimes.emulated import EmulatedRuntime
from gradgate.gpu.sources import KERNELS
from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.gate.cases import CASES
from gradgate.parity.mutants import run
from gradgate.parity.mutants.isolation import CrashError, isolated
from gradgate.parity.mutants.mutant import Mutant
from gradgate.parity.mutants.mutator import RULES, every_mutant, mutants_of, sample
from gradgate.parity.mutants.report import MutantReport
from gradgate.parity.mutants.survey import surveyed
from gradgate.parity.mutants.survivors import EQUIVALENT, MISSED, REVIEWS, Review
from gradgate.parity.mutants.trial import Outcome, Status

SOURCE = """#include "values.cuh"
// a + b
void f(const float* x, int n) {
  int i = n / 2, j = g<Sum, 4>(x);
  wait_for_earlier_kernels();
  float y = x[i];
  if (y < 0.5f) put(x, y);
#ifndef EMULATED
  asm(n - 7);
#else
  twin(n - 7);
#endif
}
"""


def console():
    return Console(file=io.StringIO(), width=200)


def mutated(old, new, file="scale.cu"):
    start = (KERNELS / file).read_text().rindex(old)
    return Mutant(f"{file}:{new}", "operator", file, start, start + len(old), new)


@pytest.fixture(scope="module")
def gate():
    return run.Gate(EmulatedRuntime(), ["scale", "rope-far"], console())


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("operator", {("/", "*"), ("Sum", "Max")}),
        ("comparison", {("<", "<="), ("<", ">="), ("y < 0.5f", "true")}),
        ("constant", {("2", "1"), ("2", "3"), ("4", "3"), ("4", "5"), ("0.5f", "(0.5f / 2)")}),
        ("index", {("i", "0"), ("i", "(i) + 1")}),
        ("dropped statement", {("if (y < 0.5f) put(x, y);", ";")}),
        ("clamp", {("x[i]", "fminf(fmaxf(x[i], -30), 30)")}),
        (
            "narrowed type",
            {
                ("n / 2", "u8(n / 2)"),
                ("g<Sum, 4>(x)", "u8(g<Sum, 4>(x))"),
                ("x[i]", "low_bf16(pack_bf16(x[i], 0))"),
            },
        ),
    ],
)
def test_each_rule_makes_its_changes_in_code_alone(kind, changes):
    mutants = (x for x in mutants_of("f.cu", SOURCE) if x.kind == kind)
    assert {(SOURCE[x.start : x.end], x.new) for x in mutants} == changes


def test_a_name_survives_edits_to_other_lines_and_to_comments():
    edited = SOURCE.replace("  float y", "  n += 1;\n\n    float y").replace("[i];", "[i]; // y")
    before, after = ({x.name for x in mutants_of("f.cu", text)} for text in (SOURCE, edited))
    assert before < after


def test_a_sample_is_all_files_and_kinds_in_the_seeds_order():
    first, again, other = sample(0), sample(0), sample(1)
    assert first == again != other and set(first) == set(other)
    assert len({mutant.name for mutant in first}) == len(first)
    assert {mutant.file for mutant in first} == {file.name for file in KERNELS.iterdir()}
    assert {mutant.kind for mutant in first[:500]} == set(RULES)


def test_every_reviewed_survivor_still_exists_and_has_a_class():
    assert REVIEWS.keys() - {mutant.name for mutant in every_mutant()} == set()
    assert {review.verdict for review in REVIEWS.values()} <= {*EQUIVALENT, *MISSED}


@pytest.mark.parametrize(
    ("old", "new", "outcome"),
    [
        ("scaled +", "scaled -", (Status.CAUGHT, "op scale.out")),
        (">= count", "> count", (Status.CAUGHT, "outside")),
        ("return;", "for (volatile int i = 1; i;) {}", (Status.CAUGHT, "does not end")),
        ("return;", "abort();", (Status.CAUGHT, "crashes")),
        (">= count", "> count - 1", (Status.SURVIVED, "")),
        ("factor *", "factor %", (Status.INVALID, "")),
    ],
)
def test_what_becomes_of_a_mutant(gate, old, new, outcome):
    status, detail = gate.outcome(mutated(old, new))
    assert status == outcome[0] and outcome[1] in detail


def test_a_mutant_in_a_header_meets_first_the_case_that_uses_its_line(gate):
    shared = mutated("pair << 16", "pair << 15", "ptx.cuh")
    assert gate.outcome(shared).detail.startswith("scale, fast")


def test_a_run_resumes_and_draws_until_enough_compile(monkeypatch, tmp_path):
    mutants = [mutated("factor *", f"factor {operator}") for operator in "%+-"]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(run, "CASES", {"scale": CASES["scale"]})
    monkeypatch.setattr(run, "sample", lambda seed: mutants)
    calls = []
    monkeypatch.setattr(run, "isolated", lambda f, *x: calls.append(x[0]) or f(*x))
    assert list(run.run_mutants(1, 0, console()).verdicts) == mutants[1:2]
    report = run.run_mutants(2, 0, console()).as_json()
    assert (report["passed"], report["drawn"], len(report["mutants"])) == (True, 3, 2)
    assert Counter(calls) == dict.fromkeys(mutants, 1) | {"scale": 2}


def test_a_survivor_fails_the_run_unless_it_has_a_reason(emulator, monkeypatch):
    caught, harmless, missed = (mutated("factor *", new) for new in "abc")
    outcomes = {caught: Outcome(Status.CAUGHT)} | dict.fromkeys(
        (harmless, missed), Outcome(Status.SURVIVED)
    )
    report, shown = MutantReport(emulator, 0, outcomes), console()
    monkeypatch.setitem(REVIEWS, harmless.name, Review("same", "Why."))
    report.print(shown)
    assert not report.passed and f"SURVIVED {missed.name}" in shown.file.getvalue()
    monkeypatch.setitem(REVIEWS, missed.name, Review("offsets", "Why."))
    report.print(shown := console())
    assert report.passed and "caught 1 of the 2 that are not" in shown.file.getvalue()


def test_a_case_that_fails_without_a_mutant_stops_the_run(monkeypatch):
    monkeypatch.setattr("gradgate.parity.compare.bounds.GATE", 0)
    with pytest.raises(GradgateError, match="without a mutant"):
        surveyed("rope-far", "strict")


def test_only_a_workers_own_fault_counts_as_a_crash():
    with pytest.raises(CrashError):
        isolated(os.abort)
    with pytest.raises(GradgateError) as killed:
        isolated(signal.raise_signal, signal.SIGKILL)
    assert killed.type is GradgateError
    with pytest.raises(ValueError, match="invalid literal"):
        isolated(int, "x")
