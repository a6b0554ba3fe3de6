"""Reports what became of the mutants, on a terminal and as JSON."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.text import Text

from gradgate.gpu.runtimes.base import Runtime
from gradgate.parity.gate.run import ran_on
from gradgate.parity.mutants.mutant import Mutant
from gradgate.parity.mutants.survivors import EQUIVALENT, REVIEWS
from gradgate.parity.mutants.trial import Outcome, Status
from gradgate.parity.report.printing import run_verdict

UNEXPLAINED = "unexplained"


@dataclass(frozen=True)
class MutantReport:
    """The outcomes in the order drawn. It passes if every survivor has a recorded reason."""

    runtime: Runtime
    seed: int
    outcomes: dict[Mutant, Outcome]

    @property
    def verdicts(self) -> dict[Mutant, str]:
        """For each mutant that compiles: caught, a class of survivors.toml, or unexplained."""
        return {
            mutant: _verdict(mutant, outcome)
            for mutant, outcome in self.outcomes.items()
            if outcome.status != Status.INVALID
        }

    @property
    def passed(self) -> bool:
        return UNEXPLAINED not in self.verdicts.values()

    def as_json(self) -> dict[str, Any]:
        return ran_on(self.runtime) | {
            "passed": self.passed,
            "seed": self.seed,
            "drawn": len(self.outcomes),
            "mutants": [self._as_json(*item) for item in self.verdicts.items()],
        }

    def print(self, console: Console) -> None:
        for mutant, verdict in self.verdicts.items():
            if verdict == UNEXPLAINED:
                place = f" {mutant.name}, line {mutant.line}: {mutant.change}"
                place += f" {self.outcomes[mutant].detail}".rstrip()
                console.print(Text.assemble(("SURVIVED", "bold red"), place))
        counts = Counter(self.verdicts.values())
        wrong = counts.total() - sum(counts[verdict] for verdict in EQUIVALENT)
        tally = ", ".join(f"{verdict}: {count}" for verdict, count in counts.most_common())
        caught = f"caught {counts[Status.CAUGHT]} of the {wrong} that are not equivalent"
        console.print(Text.assemble("Mutants ", run_verdict(self.passed), f": {caught} ({tally})."))

    def _as_json(self, mutant: Mutant, verdict: str) -> dict[str, Any]:
        review = REVIEWS.get(mutant.name)
        return {
            "name": mutant.name,
            "kind": mutant.kind,
            "line": mutant.line,
            "change": mutant.change,
            "verdict": verdict,
            "detail": self.outcomes[mutant].detail or (review.reason if review else ""),
        }


def _verdict(mutant: Mutant, outcome: Outcome) -> str:
    if outcome.status == Status.CAUGHT:
        return str(Status.CAUGHT)
    return REVIEWS[mutant.name].verdict if mutant.name in REVIEWS else UNEXPLAINED
