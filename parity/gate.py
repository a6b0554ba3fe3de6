"""Runs cases and reports on them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpu.runtimes.base import KernelFault, Runtime
from oracle.spec.config import Precision
from parity import results
from parity.cases import Case, gated_precisions
from parity.metric import Check
from parity.results import CaseResult

KINDS = {
    results.MODEL: "whole model",
    results.COSINE: "1 - cosine",
    results.OPS: "ops replayed",
    results.GRAPH: "graph",
    results.ADAMW: "AdamW",
    results.L2WRAP: "L2Wrap alone",
}


@dataclass(frozen=True)
class GateReport:
    runtime: Runtime
    cases: list[CaseResult]

    @property
    def passed(self) -> bool:
        return bool(self.cases) and all(case.passed for case in self.cases)

    def as_json(self) -> dict[str, Any]:
        return {
            "backend": self.runtime.name,
            "device": self.runtime.device,
            "toolchain": self.runtime.toolchain,
            "passed": self.passed,
            "cases": [case.as_json() for case in self.cases],
        }


def run_case(case: Case, runtime: Runtime, precision: Precision, seed: int = 0) -> CaseResult:
    """`case.run`, but a fault in a launch becomes a failed check."""
    try:
        return case.run(runtime, precision, seed)
    except KernelFault as fault:
        check = Check(f"{str(fault).split()[0].rstrip(':')}.launch", math.inf, 0, str(fault))
        return CaseResult(case.name, precision, {results.OPS: [check]})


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
        done = [run_case(case, runtime, precision, seed) for precision in precisions]
        print_case(console, done)
        report.cases.extend(done)
    failed = sum(not case.passed for case in report.cases)
    verdict = Text("passed", "bold green") if report.passed else Text("FAILED", "bold red")
    counts = f"{len(report.cases) - failed} of {len(report.cases)} cases"
    console.print(Text.assemble("Gate ", verdict, f": {counts}, {runtime.device}."))
    return report


def print_case(console: Console, done: Sequence[CaseResult]) -> None:
    """A table with each kind of check's worst tensor, then every failing tensor in full."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_column(Text(done[0].name), min_width=19, no_wrap=True)
    table.add_column("worst tensor", min_width=30, overflow="fold")
    for heading in ("error", "bound", ""):
        table.add_column(heading, justify="right", no_wrap=True)
    for case in done:
        for kind, checks in case.groups.items():
            worst = max(checks, key=lambda check: check.share)
            verdict = Text("ok", "green") if worst.passed else Text("FAIL", "bold red")
            title, numbers = f"{case.precision:6} {KINDS[kind]}", (worst.error, worst.bound)
            table.add_row(title, Text(worst.name), *(f"{x:.1e}" for x in numbers), verdict)
    console.print(table)
    for case in done:
        for name, check in case.failures:
            line = f"{case.precision} {name}: error {check.error:.2e}, bound {check.bound:.2e}"
            console.print(Text.assemble(("FAIL ", "bold red"), line, "\n     ", check.detail))
    console.print()
