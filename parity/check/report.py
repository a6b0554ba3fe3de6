"""The result of `gradgate.check`, as text and as JSON."""

import math
import textwrap
from dataclasses import dataclass
from statistics import median
from typing import Any

from gradgate.parity.check.bias import BIAS
from gradgate.parity.check.dtypes import DTYPES, is_half
from gradgate.parity.check.hints import find_hints
from gradgate.parity.check.op import Case, Op
from gradgate.parity.check.outcome import Outcome, tensor_of
from gradgate.parity.compare import kinds
from gradgate.parity.compare.metric import Check
from gradgate.parity.report.results import CaseResult

REPR_WIDTH = 240  # pytest cuts the middle out of a longer one
LINE_WIDTH = 100
MOST_LINES = 30  # of an exception's message


@dataclass(frozen=True, repr=False)
class CheckReport:
    """A check's result, which is true if it passed. `repr` is one line, and `str` all of it."""

    op: Op
    framework: str
    dtype: str
    device: str
    seed: int
    limits: list[str]
    unchecked: list[str]
    tf32_remedy: str
    outcomes: list[Outcome]

    @property
    def cases(self) -> list[CaseResult]:
        """Each case's result, smallest first."""
        half = is_half(DTYPES[self.dtype])
        return [
            CaseResult(x.case.name, "fast" if half else "strict", {kinds.MODEL: x.checks})
            for x in self._checked
        ]

    @property
    def passed(self) -> bool:
        return bool(self._checked) and all(case.passed for case in self.cases)

    @property
    def failing(self) -> list[str]:
        """The tensors that fail in any case; "forward" or "backward" if that pass broke."""
        names = (tensor_of(c) for _, checks in self._failures for c in checks)
        return list(dict.fromkeys(names))

    @property
    def title(self) -> str:
        return f"{self.op.name} in {self.framework}, {self.dtype}, on {self.device}"

    @property
    def hints(self) -> list[str]:
        if not self._failures:
            return []
        hints = find_hints(self.op, self._checked, DTYPES[self.dtype], self.tf32_remedy)
        return [hint for hint in hints if hint]

    @property
    def notes(self) -> list[str]:
        """What is worth knowing but is no failure."""
        return list(dict.fromkeys(note for x in self.outcomes for note in x.notes))

    @property
    def over_least(self) -> dict[str, float]:
        """Each tensor's RMS error over the least possible, that of storing it. A median."""
        ratios: dict[str, list[float]] = {}
        for name, ratio in (item for x in self.outcomes for item in x.over_least.items()):
            if math.isfinite(ratio):
                ratios.setdefault(name, []).append(ratio)
        return {name: float(f"{median(x):.3g}") for name, x in ratios.items()}

    def as_json(self) -> dict[str, Any]:
        return {
            "op": self.op.name,
            "options": self.op.options,
            "framework": self.framework,
            "dtype": self.dtype,
            "device": self.device,
            "seed": self.seed,
            "limits": self.limits,
            "passed": self.passed,
            "hints": self.hints,
            "notes": self.notes,
            "over_least": self.over_least,
            "cases": [case.as_json() for case in self.cases],
        }

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        head = f"{self.op.name} {self.dtype} {self._verdict()}"
        if self.passed:
            return f"<{head}>"
        case, (check, *_) = self._failures[0]
        what, position = _headline(check), check.error_map and check.error_map.position
        if math.isfinite(check.error) and position and position.coordinates:
            what += f" at {position._replace(edges=position.edges and position.edges[:1])}"
        else:
            what += f": {check.detail}"
        trait = next((f" {hint}" for hint in self.hints if hint.startswith("Fails only")), "")
        text = " ".join(f"{head}. {case.name}: {what.rstrip('.')}.".split())
        room = REPR_WIDTH - len(trait) - 2
        return f"<{text if len(text) <= room else text[: room - 3] + '...'}{trait}>"

    def __str__(self) -> str:
        lines = [f"{self.title}: {self._verdict()}.", "", *self._table(), ""]
        if self._failures:
            case, checks = self._failures[0]
            lines.append(f"The smallest failing case is {case.name}:")
            for check in checks:
                pattern = check.error_map and check.error_map.pattern
                details = [*check.detail.splitlines()[:MOST_LINES], pattern]
                lines += [f"  {_headline(check)}", *(_wrap(x, "    ") for x in details if x)]
            lines += ["", *map(_wrap, self.hints), ""] if self.hints else [""]
        lines += [*map(_wrap, self.notes), ""] if self.notes else []
        options = self.op.options
        settings = [f"{key} {x}" for key, x in options.items() if not isinstance(x, bool)]
        settings += [key for key, x in options.items() if x is True]
        lines.append(f"Checked {self.op.signature}; {', '.join([*settings, f'seed {self.seed}'])}.")
        if self.limits:
            lines.append(_wrap(f"Within the declared limits: {'; '.join(self.limits)}."))
        if unused := [key for key, x in options.items() if x is False] + self.unchecked:
            lines.append(f"Not asked for, so not checked: {', '.join(unused)}.")
        return "\n".join(lines)

    @property
    def _checked(self) -> list[Outcome]:
        return [x for x in self.outcomes if x.checks]

    @property
    def _failures(self) -> list[tuple[Case, list[Check]]]:
        return [(x.case, x.failures) for x in self.outcomes if x.failures]

    def _verdict(self) -> str:
        if self.passed:
            return f"passed all {len(self._checked)} cases"
        return f"FAILED {len(self._failures)} of {len(self._checked)} cases"

    def _table(self) -> list[str]:
        """Tabulate each tensor in the case where it does worst."""
        found: dict[str, list[tuple[Check, Case]]] = {}
        for outcome in self.outcomes:
            for check in outcome.checks:
                found.setdefault(tensor_of(check), []).append((check, outcome.case))
        width, ratios = max(map(len, [*found, "tensor"])), self.over_least
        lines = [f"  {'tensor':{width}}  failed    error    bound  × least  worst case"]
        for name, pairs in found.items():
            worst, case = max(pairs, key=lambda pair: pair[0].share)
            failed = len({case.name for check, case in pairs if not check.passed})
            numbers = f"{worst.error:7.1e}  {worst.bound:7.1e}"
            numbers = numbers if math.isfinite(worst.error) else f"{'-':>7}  {'-':>7}"
            ratio = f"{ratios[name]:.3g}" if name in ratios else "-"
            lines.append(f"  {name:{width}}  {failed:6}  {numbers}  {ratio:>7}  {case.name}")
        return lines


def _headline(check: Check) -> str:
    if not math.isfinite(check.error):
        return check.name
    verb = "is" if check.name.endswith(BIAS) else "has error"
    return f"{check.name} {verb} {check.error:.1e}, bound {check.bound:.1e}"


def _wrap(text: str, indent: str = "") -> str:
    return textwrap.fill(text, LINE_WIDTH, initial_indent=indent, subsequent_indent=indent)
