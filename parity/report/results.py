"""What the gate found."""

import math
from dataclasses import dataclass
from typing import Any

from gradgate.oracle.spec.config import Precision
from gradgate.parity.compare.kinds import full_name
from gradgate.parity.compare.metric import Check
from gradgate.parity.report.culprit import Culprit, find_culprit


@dataclass(frozen=True)
class CaseResult:
    """`layers` are the model's, in the order they run."""

    name: str
    precision: Precision
    groups: dict[str, list[Check]]
    layers: tuple[str, ...] = ()

    @property
    def checks(self) -> list[tuple[str, Check]]:
        return [
            (full_name(kind, check), check)
            for kind, checks in self.groups.items()
            for check in checks
        ]

    @property
    def failures(self) -> list[tuple[str, Check]]:
        return [(name, check) for name, check in self.checks if not check.passed]

    @property
    def passed(self) -> bool:
        return bool(self.groups) and all(self.groups.values()) and not self.failures

    @property
    def culprit(self) -> Culprit | None:
        """None if no check failed."""
        return find_culprit(self.groups, self.layers)

    def as_json(self) -> dict[str, Any]:
        """A tensor that was checked several times stands with its worst. No error is null."""
        worst = dict(sorted(self.checks, key=lambda item: item[1].share))
        checks = {name: worst[name] for name, _ in self.checks}
        culprit = self.culprit
        return {
            "name": self.name,
            "precision": self.precision,
            "passed": self.passed,
            "errors": {name: _short(check.error) for name, check in checks.items()},
            "bounds": {name: _short(check.bound) for name, check in checks.items()},
            "failures": [f"{name}: {check.detail}" for name, check in self.failures],
            "culprit": culprit and culprit.as_json(),
        }


def _short(x: float) -> float | None:
    return float(f"{x:.3g}") if math.isfinite(x) else None
