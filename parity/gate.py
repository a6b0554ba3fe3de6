"""Runs cases and reports on them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gpu.runtimes.base import KernelFault, Runtime
from oracle.spec.config import Precision
from parity import bounds
from parity.cases import gated_precisions
from parity.kinds import GRAPH, LAUNCH, OPS, TITLES
from parity.metric import Check
from parity.replay import checks_until
from parity.results import CaseResult
from parity.variants import Case, applies

LISTED = 8  # failing tensors of a case, besides the culprit


@dataclass(frozen=True)
class GateReport:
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
    """How a JSON report begins."""
    return {"backend": runtime.name, "device": runtime.device, "toolchain": runtime.toolchain}


def run_case(case: Case, runtime: Runtime, precision: Precision, seed: int = 0) -> CaseResult:
    """`case.run`, but a fault in a launch becomes a failed check."""
    try:
        return case.run(runtime, precision, seed)
    except KernelFault as fault:
        if checks := checks_until(fault):
            return CaseResult(case.name, precision, {OPS: checks})
        check = Check(LAUNCH, math.inf, bounds.GATE, str(fault))
        return CaseResult(case.name, precision, {GRAPH: [check]})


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
    verdict = Text("passed", "bold green") if report.passed else Text("FAILED", "bold red")
    counts = f"{len(report.cases) - failed} of {len(report.cases)} cases"
    console.print(Text.assemble("Gate ", verdict, f": {counts}, {report.runtime.device}."))


def print_case(console: Console, done: Sequence[CaseResult]) -> None:
    """A table with each kind of check's worst tensor, then the first failures and the culprit."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_column(Text(done[0].name), min_width=19, no_wrap=True)
    table.add_column("worst tensor", min_width=30, overflow="fold")
    for heading in ("error", "bound", ""):
        table.add_column(heading, justify="right", no_wrap=True)
    for case in done:
        for kind, checks in case.groups.items():
            worst = max(checks, key=lambda check: check.share)
            verdict = Text("ok", "green") if worst.passed else Text("FAIL", "bold red")
            title, numbers = (
                f"{case.precision:6} {TITLES.get(kind, kind)}",
                (worst.error, worst.bound),
            )
            table.add_row(title, Text(worst.name), *(f"{x:.1e}" for x in numbers), verdict)
    console.print(table)
    for case in done:
        if culprit := case.culprit:
            _print_failures(console, case)
            console.print(
                Text.assemble(
                    ("CULPRIT ", "bold red"), f"{case.precision}: ", (culprit.headline, "bold")
                )
            )
            facts = Table.grid(padding=(0, 2))
            facts.add_column(style="dim")
            facts.add_column(overflow="fold")
            for name, fact in culprit.facts.items():
                facts.add_row(name, Text(fact))
            console.print(Padding.indent(facts, 5))
    console.print()


def _print_failures(console: Console, case: CaseResult) -> None:
    """Each tensor's first failure, the ops' first. What merely received NaN comes last."""
    failures = sorted(case.failures, key=lambda item: (item[1].void, not item[1].origin))
    first: dict[str, Check] = {}
    for name, check in failures:
        first.setdefault(name, check)
    listed = [(name, check) for name, check in first.items() if not check.void][:LISTED]
    for name, check in listed or failures[:1]:
        line = f"{case.precision} {name}: error {check.error:.2e}, bound {check.bound:.2e}"
        console.print(Text.assemble(("FAIL ", "bold red"), line))
        console.print(Padding.indent(Text(check.detail), 5))
    if rest := len(failures) - max(len(listed), 1):
        void = sum(check.void for _, check in failures[max(len(listed), 1) :])
        starved = f", {void:,} of them for want of usable inputs" if void else ""
        console.print(
            f"     ... and {rest:,} more failed check{'s' * (rest > 1)}{starved}", highlight=False
        )
