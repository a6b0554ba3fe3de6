"""Prints a case's result on a terminal, in the style that all reports share."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gradgate.parity.compare.kinds import TITLES
from gradgate.parity.report.diagnosis import Diagnosis
from gradgate.parity.report.results import CaseResult

LISTED = 8  # failing tensors of a case, besides the culprit
INDENT = len("FAIL ")


def plain_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)


def run_verdict(passed: bool) -> Text:
    return Text("passed", "bold green") if passed else Text("FAILED", "bold red")


def print_case(console: Console, done: Sequence[CaseResult]) -> None:
    """Print the worst tensor of each kind of check, then any failures and their culprit."""
    table = plain_table()
    table.add_column(Text(done[0].name), min_width=19, no_wrap=True)
    table.add_column("worst tensor", min_width=30, overflow="fold")
    for heading in ("error", "bound", ""):
        table.add_column(heading, justify="right", no_wrap=True)
    for case in done:
        for kind, checks in case.groups.items():
            worst = max(checks, key=lambda check: check.share)
            verdict = Text("ok", "green") if worst.passed else Text("FAIL", "bold red")
            title = f"{case.precision:6} {TITLES.get(kind, kind)}"
            error, bound = f"{worst.error:.1e}", f"{worst.bound:.1e}"
            table.add_row(title, Text(worst.name), error, bound, verdict)
    console.print(table)
    for case in done:
        if culprit := case.culprit:
            _print_failures(console, case)
            _print_culprit(console, culprit, case.precision)
    console.print()


def _print_failures(console: Console, case: CaseResult) -> None:
    """Print the first few failures. A void one is shown only if there is no other."""
    failures = sorted(case.failures, key=lambda item: (item[1].void, not item[1].origin))
    listed = list(case.first_failures.items())[:LISTED] or failures[:1]
    for name, check in listed:
        line = f"{case.precision} {name}: error {check.error:.2e}, bound {check.bound:.2e}"
        console.print(Text.assemble(("FAIL ", "bold red"), line))
        console.print(Padding.indent(Text(check.detail), INDENT))
    if rest := len(failures) - len(listed):
        void = sum(check.void for _, check in failures[len(listed) :])
        more = f"     ... and {rest:,} more failed check{'s' * (rest > 1)}"
        more += f", {void:,} of them for want of usable inputs" if void else ""
        console.print(more, highlight=False)


def _print_culprit(console: Console, culprit: Diagnosis, precision: str) -> None:
    label = "CULPRIT ", "bold red"
    console.print(Text.assemble(label, f"{precision}: ", (culprit.headline, "bold")))
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="dim")
    facts.add_column(overflow="fold")
    for name, fact in culprit.facts.items():
        facts.add_row(name, Text(fact))
    console.print(Padding.indent(facts, INDENT))
