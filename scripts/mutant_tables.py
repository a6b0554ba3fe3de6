"""The manual's tables of the mutants, from their record in docs/figures."""

from collections import Counter

from gradgate.parity.mutants.survivors import EQUIVALENT, MISSED
from scripts.markdown import table
from scripts.record_figure import Report


def by_kind(report: Report) -> str:
    def row(label: str, *kinds: str) -> list[str]:
        caught = sum(report["caught"][kind] for kind in kinds)
        survived = [x["verdict"] for x in report["mutants"] if x["kind"] in kinds]
        missed = sum(verdict not in EQUIVALENT for verdict in survived)
        counts = caught + len(survived), len(survived) - missed, caught, missed
        return [label, *(f"{count:,}" for count in counts), f"{caught / (caught + missed):.1%}"]

    rows = [*(row(kind, kind) for kind in report["caught"]), row("**all**", *report["caught"])]
    return table(["Kind", "Compile", "Equivalent", "Caught", "Missed", "Share caught"], rows)


def survivors(report: Report) -> str:
    counts = Counter(mutant["verdict"] for mutant in report["mutants"])
    rows = (
        [f"`{name}`", "equivalent" if name in EQUIVALENT else "missed", meaning, str(counts[name])]
        for name, meaning in (EQUIVALENT | MISSED).items()
    )
    return table(["Class", "Counts as", "Meaning", "Mutants"], rows)
