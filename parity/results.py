"""What the gate found."""

import math
from dataclasses import dataclass
from typing import Any

from oracle.spec.config import Precision
from parity.metric import Check

# The kinds of check. A report puts a kind's name before its tensors', except for the first.
MODEL, COSINE, OPS, GRAPH, ADAMW, L2WRAP = "model", "cosine", "op", "graph", "adamw", "l2wrap"


@dataclass(frozen=True)
class CaseResult:
    name: str
    precision: Precision
    groups: dict[str, list[Check]]

    @property
    def checks(self) -> list[tuple[str, Check]]:
        return [
            (check.name if kind == MODEL else f"{kind} {check.name}", check)
            for kind, checks in self.groups.items()
            for check in checks
        ]

    @property
    def failures(self) -> list[tuple[str, Check]]:
        return [(name, check) for name, check in self.checks if not check.passed]

    @property
    def passed(self) -> bool:
        return bool(self.groups) and all(self.groups.values()) and not self.failures

    def as_json(self) -> dict[str, Any]:
        """A tensor that was checked several times stands with its worst. No error is null."""
        worst = dict(sorted(self.checks, key=lambda item: item[1].share))
        checks = {name: worst[name] for name, _ in self.checks}
        return {
            "name": self.name,
            "precision": self.precision,
            "passed": self.passed,
            "errors": {name: _short(check.error) for name, check in checks.items()},
            "bounds": {name: _short(check.bound) for name, check in checks.items()},
            "failures": [f"{name}: {check.detail}" for name, check in self.failures],
        }


def _short(x: float) -> float | None:
    return float(f"{x:.3g}") if math.isfinite(x) else None
