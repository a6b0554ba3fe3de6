"""Plots each tensor's error over its bound as a mark on a logarithmic axis."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from gradgate.parity.compare.kinds import MODEL, OPS, TITLES
from gradgate.parity.compare.metric import Check
from gradgate.parity.report.layers import layer_of
from gradgate.parity.report.results import CaseResult

# Places on the line run from 0 to 100. Its ends are for errors that are zero or not finite.
LOWEST, HIGHEST = -6, 4  # powers of ten
ZERO, FIRST, LAST, INFINITE = 2, 12, 89, 97

MOST_UNGROUPED = 40  # tensors that get a row each, where no order of layers is known


class Row(NamedTuple):
    """A layer's tensors or an op's results, each under its short name."""

    name: str
    checks: dict[str, Check]

    @property
    def worst(self) -> Check:
        return worst(self.checks.values())


def place(share: float) -> float:
    if not 0 < share < math.inf:
        return INFINITE if share else ZERO
    power = min(max(math.log10(share), LOWEST), HIGHEST)
    return round(FIRST + (LAST - FIRST) * (power - LOWEST) / (HIGHEST - LOWEST), 1)


TICKS = [
    (ZERO, "0"),
    (place(1e-6), "10⁻⁶"),
    (place(1e-4), "10⁻⁴"),
    (place(1e-2), "10⁻²"),
    (place(1), "bound"),
    (place(1e2), "10²"),
    (place(1e4), "10⁴"),
    (INFINITE, "∞"),
]


def number(x: float) -> str:
    if not math.isfinite(x):
        return "NaN" if math.isnan(x) else "∞"
    return f"{x:.1e}".replace("e-0", "e-").replace("e+0", "e") if x else "0"


def state(check: Check) -> str:
    return "ok" if check.passed else "void" if check.void else "bad"


def worst(checks: Iterable[Check]) -> Check:
    """Return the worst check. A real failure outranks a void one."""
    return max(checks, key=lambda check: (state(check) == "bad", check.share))


def marks(checks: Iterable[Check]) -> dict[str, str]:
    """Return an SVG path of dots for each state, top to bottom in a 100 × 10 box."""
    checks = list(checks)
    dots: dict[str, dict[str, None]] = {}
    for index, check in enumerate(checks):
        dot = f"M{place(check.share):g} {round(2 + 6 * (index + 0.5) / len(checks))}h0"
        dots.setdefault(state(check), {})[dot] = None
    return {name: "".join(path) for name, path in dots.items()}


def panels(case: CaseResult) -> list[tuple[str, list[Row]]]:
    """Group each kind of check into rows: layers in running order, or ops with failures first."""
    titles = {MODEL: "tensors"} if list(case.groups) == [MODEL] else TITLES
    return [
        (titles.get(kind, kind), _rows(checks, kind, case.layers))
        for kind, checks in sorted(case.groups.items(), key=lambda group: group[0] == OPS)
        if checks
    ]


def _rows(checks: Sequence[Check], kind: str, layers: Sequence[str]) -> list[Row]:
    if kind == OPS and all(check.origin for check in checks):
        rows = _grouped(checks, lambda name: name.partition(".")[0])
        return sorted(rows, key=lambda row: state(row.worst) != "bad")
    if layers and kind != OPS:
        ranks = {layer: rank for rank, layer in enumerate(layers)}
        return sorted(_grouped(checks, layer_of), key=lambda row: ranks.get(row.name, len(ranks)))
    return _grouped(checks, layer_of if len({c.name for c in checks}) > MOST_UNGROUPED else str)


def _grouped(checks: Sequence[Check], group_of: Callable[[str], str]) -> list[Row]:
    """Group checks into rows, keeping the worst check of each tensor."""
    groups: dict[str, dict[str, Check]] = {}
    for check in checks:
        name = group_of(check.name)
        members, short = groups.setdefault(name, {}), check.name.split(f"{name}.", 1)[-1]
        members[short] = worst([members.get(short, check), check])
    return [Row(name, members) for name, members in groups.items()]
