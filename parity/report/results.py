"""A case's result: its checks, verdict and culprit."""

import math
from dataclasses import dataclass
from typing import Any

from gradgate.oracle.spec.config import Precision
from gradgate.parity.compare.metric import Check
from gradgate.parity.report.diagnosis import Diagnosis, diagnose


@dataclass(frozen=True)
class CaseResult:
    """A case's checks in one precision, by kind. `layers` are its model's, in running order."""

    name: str
    precision: Precision
    groups: dict[str, list[Check]]
    layers: tuple[str, ...] = ()

    @property
    def checks(self) -> list[tuple[str, Check]]:
        return [(c.full_name(kind), c) for kind, checks in self.groups.items() for c in checks]

    @property
    def failures(self) -> list[tuple[str, Check]]:
        return [(name, check) for name, check in self.checks if not check.passed]

    @property
    def first_failures(self) -> dict[str, Check]:
        """Each tensor's first failure that is not void, with the ops' before the others."""
        first: dict[str, Check] = {}
        for name, check in sorted(self.failures, key=lambda item: not item[1].origin):
            if not check.void:
                first.setdefault(name, check)
        return first

    @property
    def passed(self) -> bool:
        return bool(self.groups) and all(self.groups.values()) and not self.failures

    @property
    def culprit(self) -> Diagnosis | None:
        """The root cause of the failures, or None if no check failed."""
        return diagnose(self.groups, self.layers)

    def as_json(self) -> dict[str, Any]:
        """Return each tensor's worst error and bound. One that is not finite is null."""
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
