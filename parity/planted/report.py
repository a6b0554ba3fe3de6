"""Reports what became of the planted bugs, on a terminal and as JSON."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.text import Text

from gradgate.parity.planted.trial import Outcome, Status
from gradgate.parity.report.printing import plain_table, run_verdict

STYLES = {Status.CAUGHT: "green", Status.NEEDS_GPU: "yellow"}  # every other status fails the run


@dataclass(frozen=True)
class PlantedReport:
    backend: str
    device: str
    toolchain: str
    outcomes: list[Outcome]

    @property
    def passed(self) -> bool:
        statuses = {outcome.status for outcome in self.outcomes}
        return Status.CAUGHT in statuses and statuses <= STYLES.keys()

    def as_json(self) -> dict[str, Any]:
        return {
            "backend": self.backend,
            "device": self.device,
            "toolchain": self.toolchain,
            "passed": self.passed,
            "bugs": [_as_json(outcome) for outcome in self.outcomes],
        }

    def print(self, console: Console) -> None:
        table = plain_table()
        for heading in ("bug\nkind", "where", "caught by\nop or check named"):
            table.add_column(heading, overflow="fold")
        for outcome in self.outcomes:
            bug, status = outcome.bug, outcome.status
            elsewhere = ", emulated" if outcome.backend not in ("", self.backend) else ""
            verdict = outcome.caught_by + elsewhere if status == Status.CAUGHT else status
            table.add_row(
                Text.assemble((bug.name, "bold"), "\n", (bug.kind, "dim")),
                Text(f"{bug.edit.file.removeprefix('kernels/')}\n{bug.kernel}"),
                Text.assemble((verdict, STYLES.get(status, "bold red")), "\n", outcome.named),
            )
        console.print(table)
        for outcome in self.outcomes:
            if outcome.status not in STYLES:
                label = outcome.status.upper(), "bold red"
                console.print(Text.assemble(label, f" {outcome.bug.name}: {outcome.detail}"))
        counts = Counter(outcome.status for outcome in self.outcomes)
        tally = ", ".join(f"{status}: {counts[status]}" for status in Status if counts[status])
        ending = run_verdict(self.passed)
        console.print(Text.assemble("\nPlanted bugs ", ending, f" ({tally}), {self.device}."))


def _as_json(outcome: Outcome) -> dict[str, Any]:
    bug = outcome.bug
    return {
        "name": bug.name,
        "kind": str(bug.kind),
        "file": f"gpu/{bug.edit.file}",
        "kernel": bug.kernel or None,
        "status": str(outcome.status),
        "backend": outcome.backend or None,
        "caught_by": outcome.caught_by or None,
        "named": outcome.named or None,
        "detail": outcome.detail,
    }
