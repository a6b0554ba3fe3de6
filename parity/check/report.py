"""The result of `gradgate.check`, as text and as JSON."""

import math
import textwrap
from dataclasses import dataclass
from typing import Any

from gradgate.parity.check.dtypes import DTYPES, is_half, roundoff
from gradgate.parity.check.hints import common_trait
from gradgate.parity.check.op import Case, Op
from gradgate.parity.compare import kinds
from gradgate.parity.compare.metric import Check
from gradgate.parity.report.results import CaseResult

REPR_WIDTH = 240  # pytest cuts the middle out of a longer one
LINE_WIDTH = 100
MOST_LINES = 30  # of an exception's message

ROUNDINGS = 32  # how many roundings' worth of error could still be rounding alone
TF32_ROUNDOFF = 2**-11


@dataclass(frozen=True, repr=False)
class CheckReport:
    """A check's result, which is true if it passed. `repr` is one line, and `str` all of it."""

    op: Op
    framework: str
    dtype: str
    device: str
    seed: int
    limits: list[str]
    tf32_remedy: str
    outcomes: list[tuple[Case, list[Check]]]

    @property
    def cases(self) -> list[CaseResult]:
        """Each case's result, smallest first."""
        half = is_half(DTYPES[self.dtype])
        return [
            CaseResult(case.name, "fast" if half else "strict", {kinds.MODEL: checks})
            for case, checks in self.outcomes
        ]

    @property
    def passed(self) -> bool:
        return bool(self.outcomes) and all(case.passed for case in self.cases)

    @property
    def failing(self) -> list[str]:
        """The tensors that fail in any case; "forward" or "backward" if that pass broke."""
        names = (c.name.split()[0] for _, checks in self._failures for c in checks)
        return list(dict.fromkeys(names))

    @property
    def title(self) -> str:
        return f"{self.op.name} in {self.framework}, {self.dtype}, on {self.device}"

    @property
    def hints(self) -> list[str]:
        if self.passed:
            return []
        failed = [case for case, _ in self._failures]
        passed = [case for case, _ in self.outcomes if case not in failed]
        hints = [common_trait(self.op, failed, passed)]
        if all(name.startswith("d") for name in self.failing):
            hints.append(f"The forward is right; only {', '.join(self.failing)} failed.")
        if {"forward", "backward"} & set(self.failing):
            hint = "If it does not take some sizes, declare that as limits."
            hints.append(f"It is called as {self.op.signature}. {hint}")
        else:
            hints.append(self.op.hint(failed) or self._rounding_hint())
        return [hint for hint in hints if hint]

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
        options = self.op.options
        settings = [f"{key} {x}" for key, x in options.items() if not isinstance(x, bool)]
        settings += [key for key, x in options.items() if x is True]
        lines.append(f"Checked {self.op.signature}; {', '.join([*settings, f'seed {self.seed}'])}.")
        if self.limits:
            lines.append(_wrap(f"Within the declared limits: {'; '.join(self.limits)}."))
        if unused := [key for key, x in options.items() if x is False]:
            lines.append(f"Not asked for, so not checked: {', '.join(unused)}.")
        return "\n".join(lines)

    @property
    def _failures(self) -> list[tuple[Case, list[Check]]]:
        failed = ((case, [c for c in checks if not c.passed]) for case, checks in self.outcomes)
        return [(case, checks) for case, checks in failed if checks]

    def _verdict(self) -> str:
        if self.passed:
            return f"passed all {len(self.outcomes)} cases"
        return f"FAILED {len(self._failures)} of {len(self.outcomes)} cases"

    def _table(self) -> list[str]:
        """Tabulate each tensor in the case where it does worst."""
        found: dict[str, list[tuple[Check, Case]]] = {}
        for case, checks in self.outcomes:
            for check in checks:
                found.setdefault(check.name.split()[0], []).append((check, case))
        width = max(map(len, [*found, "tensor"]))
        lines = [f"  {'tensor':{width}}  failed    error    bound  worst case"]
        for name, pairs in found.items():
            worst, case = max(pairs, key=lambda pair: pair[0].share)
            failed = sum(not check.passed for check, _ in pairs)
            numbers = f"{worst.error:7.1e}  {worst.bound:7.1e}"
            numbers = numbers if math.isfinite(worst.error) else f"{'-':>7}  {'-':>7}"
            lines.append(f"  {name:{width}}  {failed:6}  {numbers}  {case.name}")
        return lines

    def _rounding_hint(self) -> str:
        """Return a hint if the errors are so small that rounding could be their cause."""
        failures = [check for _, checks in self._failures for check in checks]
        typical = sorted(check.error for check in failures)[len(failures) // 2]
        if is_half(DTYPES[self.dtype]) and typical < ROUNDINGS * roundoff(DTYPES[self.dtype]):
            return (
                f"Errors of this size can come from sums or intermediates kept in {self.dtype}, "
                "where the bound expects float32. A run in float32 tells that from a mistake."
            )
        if self.tf32_remedy and self.dtype == "float32" and typical < ROUNDINGS * TF32_ROUNDOFF:
            return f"Matmuls in tf32 would give errors of this size: {self.tf32_remedy}."
        return ""


def _headline(check: Check) -> str:
    if not math.isfinite(check.error):
        return check.name
    return f"{check.name} has error {check.error:.1e}, bound {check.bound:.1e}"


def _wrap(text: str, indent: str = "") -> str:
    return textwrap.fill(text, LINE_WIDTH, initial_indent=indent, subsequent_indent=indent)
