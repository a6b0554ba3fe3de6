"""What was found in one case."""

import math
from dataclasses import dataclass, field

from gradgate.parity.check.op import Case
from gradgate.parity.compare import bounds
from gradgate.parity.compare.metric import Check


@dataclass
class Outcome:
    """A case's checks, and `notes` on what is no failure. A case without checks was left out."""

    case: Case
    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    gradients: list[str] = field(default_factory=list)  # their names
    over_least: dict[str, float] = field(default_factory=dict)  # error over the least possible
    random: set[str] = field(default_factory=set)  # the tensors whose error was shown not to repeat

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if not check.passed]


def tensor_of(check: Check) -> str:
    """Return the name of the tensor or the pass that a check is about."""
    return check.name.split()[0]


def failure(name: str, why: str) -> Check:
    """Return a failed check that has no error to measure."""
    return Check(name, math.inf, bounds.GATE, why)
