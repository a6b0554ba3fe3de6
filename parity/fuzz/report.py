"""Reports what a run of the fuzzer found, and replays saved failures."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rich.console import Console
from rich.text import Text

from gradgate.gpu.runtimes.base import Runtime
from gradgate.parity.compare import bounds, kinds
from gradgate.parity.fuzz.trial import Trial
from gradgate.parity.gate.run import ran_on
from gradgate.parity.report.printing import plain_table, print_case, run_verdict
from gradgate.parity.report.results import CaseResult


class Failure(NamedTuple):
    """The smallest failing trial that was found, and the file that holds it."""

    trial: Trial
    result: CaseResult
    file: str


@dataclass
class Tally:
    """Counts one subject's distinct trials. `excuses` say why some are ill-conditioned."""

    cases: int = 0
    excuses: list[str] = field(default_factory=list)
    failure: Failure | None = None

    def count(self, result: CaseResult) -> None:
        self.cases += 1
        if result.passed and kinds.EXCUSED in result.groups:
            check = result.groups[kinds.EXCUSED][0]
            shown = f"{result.precision} {check.name} is off by {check.error:.1e}; {check.detail}"
            self.excuses.append(shown)

    def as_json(self) -> dict[str, Any]:
        failure = self.failure and self.failure.result.as_json() | {"file": self.failure.file}
        return {"cases": self.cases, "excuses": self.excuses, "failure": failure}


@dataclass
class FuzzReport:
    runtime: Runtime
    seed: int
    tallies: dict[str, Tally]
    seconds: float = 0

    @property
    def cases(self) -> int:
        return sum(tally.cases for tally in self.tallies.values())

    @property
    def excused(self) -> int:
        return sum(len(tally.excuses) for tally in self.tallies.values())

    @property
    def failures(self) -> list[Failure]:
        return [tally.failure for tally in self.tallies.values() if tally.failure]

    @property
    def excused_too_many(self) -> bool:
        return self.excused > bounds.EXCUSED_SHARE * max(self.cases, bounds.FEWEST_CASES)

    @property
    def passed(self) -> bool:
        return self.cases > 0 and not self.failures and not self.excused_too_many

    def __str__(self) -> str:
        excused = f"{self.excused} excused ({self.excused / max(self.cases, 1):.1%})"
        return f"{self.cases:,} cases, {len(self.failures)} failed, {excused}"

    def as_json(self) -> dict[str, Any]:
        return ran_on(self.runtime) | {
            "passed": self.passed,
            "seed": self.seed,
            "seconds": round(self.seconds, 1),
            "cases": self.cases,
            "excused": self.excused,
            "subjects": {name: tally.as_json() for name, tally in self.tallies.items()},
        }


def print_report(console: Console, report: FuzzReport) -> None:
    table = plain_table()
    table.add_column("subject", no_wrap=True)
    for heading in ("cases", "excused", ""):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("the first excuse", style="dim")
    for name, tally in report.tallies.items():
        good = Text("ok", "green") if tally.cases else Text("not reached")
        verdict = Text("FAIL", "bold red") if tally.failure else good
        excuse = Text(next(iter(tally.excuses), ""))
        table.add_row(name, f"{tally.cases:,}", str(len(tally.excuses) or ""), verdict, excuse)
    console.print(table, "")
    for failure in report.failures:
        console.print(Text(f"The smallest failing case is {failure.trial}"))
        print_case(console, [failure.result])
    if report.excused_too_many:
        console.print(f"More than {bounds.EXCUSED_SHARE:.0%} of the cases were ill-conditioned.")
    verdict = run_verdict(report.passed)
    run = f"seed {report.seed}, {report.seconds:.0f} s, {report.runtime.device}"
    console.print(Text.assemble("Fuzzing ", verdict, f": {report}; {run}."), soft_wrap=True)
