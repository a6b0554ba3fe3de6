"""Runs the gate on one planted bug."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import product

from gradgate.oracle.spec.config import Precision
from gradgate.parity.gate.cases import CASES, PRECISIONS
from gradgate.parity.gate.run import run_case
from gradgate.parity.gate.variants import applies
from gradgate.parity.planted.planting import planted
from gradgate.parity.report.results import CaseResult
from gradgate.parity.spec.bug import Bug


class Status(StrEnum):
    CAUGHT = "caught"
    NEEDS_GPU = "needs a GPU"
    SURVIVED = "survived"
    MISNAMED = "misnamed"
    ERROR = "error"


@dataclass(frozen=True)
class Outcome:
    """What became of a bug. `caught_by` is a case and its precisions; `named` was blamed."""

    bug: Bug
    status: Status
    backend: str = ""
    caught_by: str = ""
    named: str = ""
    detail: str = ""


def control(case: str, precision: Precision, backend: str) -> str:
    """Runs a case without any bug, and returns what is wrong with it, or nothing."""
    with planted(None, backend) as runtime:
        if not applies(CASES[case], runtime, precision):
            return f"{case} does not run in {precision} on {runtime.device}."
        result = run_case(CASES[case], runtime, precision)
    return "" if result.passed else f"{case} fails in {precision} without a bug. {result.culprit}"


def trial(bug: Bug, backend: str, gate: Sequence[str]) -> Outcome:
    """Runs the bug's case, and all of `gate` if that passes. The caller runs its `control`."""
    with planted(bug.edit, backend) as runtime:
        if not all(applies(CASES[bug.case], runtime, p) for p in bug.precisions):
            return Outcome(bug, Status.ERROR, backend, detail=f"{bug.case} does not run here.")
        results = [run_case(CASES[bug.case], runtime, p) for p in bug.precisions]
        if not any(result.passed for result in results):
            return _judge(bug, backend, results)
        if not all(result.passed for result in results):
            detail = f"{bug.case} fails in only one of the precisions."
            return Outcome(bug, Status.ERROR, backend, detail=detail)
        runs = product((CASES[name] for name in gate), PRECISIONS)
        rest = (run_case(case, runtime, p) for case, p in runs if applies(case, runtime, p))
        failed = next((result for result in rest if not result.passed), None)
    if not failed:
        return Outcome(bug, Status.SURVIVED, backend, detail="Every case passes: add one.")
    if complaint := control(failed.name, failed.precision, backend):
        return Outcome(bug, Status.ERROR, backend, detail=complaint)
    return _judge(bug, backend, [failed])


def _judge(bug: Bug, backend: str, results: Sequence[CaseResult]) -> Outcome:
    caught_by = f"{results[0].name}, {' and '.join(result.precision for result in results)}"
    for result in results:
        culprit, names = result.culprit, [name for name, _ in result.failures]
        assert culprit
        named, detail = culprit.op or culprit.name, str(culprit)
        if not bug.hazardous and any(name.endswith("launch") for name in names):
            detail = f"It faults, so it needs a kind that never runs on a GPU. {detail}"
            return Outcome(bug, Status.ERROR, backend, caught_by, named, detail)
        if miss := _miss(bug, culprit.op, names):
            return Outcome(bug, Status.MISNAMED, backend, caught_by, named, f"{miss} {detail}")
    return Outcome(bug, Status.CAUGHT, backend, caught_by, named, detail)


def _miss(bug: Bug, op: str, failed: Sequence[str]) -> str:
    if op != bug.op:
        return f"Expected {bug.op or 'no op'} to depart first."
    if not any(name.endswith(bug.check) for name in failed):
        return f"Expected {bug.check} to fail."
    others = [name for name in failed if bug.only not in name]
    return f"Expected only {bug.only} to fail, not {others[0]}." if others else ""
