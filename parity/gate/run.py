"""Runs cases and reports on them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.text import Text

from gradgate.gpu.runtimes.base import KernelFault, Runtime
from gradgate.oracle.spec.config import Precision
from gradgate.parity.compare import bounds
from gradgate.parity.compare.kinds import GRAPH, LAUNCH, OPS
from gradgate.parity.compare.metric import Check
from gradgate.parity.gate.cases import gated_precisions
from gradgate.parity.gate.replay import checks_until
from gradgate.parity.gate.variants import Case, applies
from gradgate.parity.report.printing import print_case, run_verdict
from gradgate.parity.report.results import CaseResult


@dataclass(frozen=True)
class GateReport:
    """The results of all cases of one run."""

    runtime: Runtime
    cases: list[CaseResult]

    @property
    def passed(self) -> bool:
        return bool(self.cases) and all(case.passed for case in self.cases)

    def as_json(self) -> dict[str, Any]:
        return ran_on(self.runtime) | {
            "passed": self.passed,
            "cases": [case.as_json() for case in self.cases],
        }


def ran_on(runtime: Runtime) -> dict[str, Any]:
    """The back end, device and toolchain, with which each JSON report begins."""
    return {"backend": runtime.name, "device": runtime.device, "toolchain": runtime.toolchain}


def run_case(case: Case, runtime: Runtime, precision: Precision, seed: int = 0) -> CaseResult:
    """Runs a case. A fault in a launch becomes a failed check."""
    try:
        return case.run(runtime, precision, seed)
    except KernelFault as fault:
        return fault_result(case.name, precision, fault)


def fault_result(name: str, precision: Precision, fault: KernelFault) -> CaseResult:
    if checks := checks_until(fault):
        return CaseResult(name, precision, {OPS: checks})
    return CaseResult(name, precision, {GRAPH: [Check(LAUNCH, math.inf, bounds.GATE, str(fault))]})


def run_gate(
    runtime: Runtime,
    cases: Iterable[Case],
    precisions: Sequence[Precision],
    console: Console,
    seed: int = 0,
) -> GateReport:
    precisions = gated_precisions(precisions)
    report = GateReport(runtime, [])
    for case in cases:
        done = [run_case(case, runtime, p, seed) for p in precisions if applies(case, runtime, p)]
        if done:
            print_case(console, done)
        report.cases.extend(done)
    print_verdict(console, report)
    return report


def print_verdict(console: Console, report: GateReport) -> None:
    failed = sum(not case.passed for case in report.cases)
    verdict = run_verdict(report.passed)
    counts = f"{len(report.cases) - failed} of {len(report.cases)} cases"
    console.print(Text.assemble("Gate ", verdict, f": {counts}, {report.runtime.device}."))
