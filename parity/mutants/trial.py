"""Runs the gate's cases on one mutant, until one of them fails."""

import math
import os
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from gradgate.gpu.sources import Variant
from gradgate.parity.compare.kinds import LAUNCH
from gradgate.parity.gate.cases import CASES
from gradgate.parity.gate.run import run_case
from gradgate.parity.mutants.mutant import Mutant
from gradgate.parity.mutants.survey import Run
from gradgate.parity.planted.planting import planted

COMPILE_S = 0.3  # about what a variant takes


class Status(StrEnum):
    CAUGHT = "caught"
    SURVIVED = "survived"  # every case that has the mutated file
    CUT_SHORT = "cut short"  # it survived those for which there was time
    INVALID = "does not compile"
    ERROR = "error"  # the gate raised an exception, which is no catch


class Outcome(NamedTuple):
    """What became of a mutant. If it was caught, `detail` has the case and what failed."""

    status: Status
    detail: str = ""


def trial(
    mutant: Mutant,
    runs: Sequence[Run],
    including: set[Variant],
    using: set[Variant],
    seconds: float = math.inf,
) -> Outcome:
    """Tries the mutant for up to about that much CPU time.

    The variants `including` its file get the change. Those `using` it have code for its very line.
    """
    deadline = _cpu_time() + seconds
    with planted(mutant.edit, "emulated") as runtime:
        for run in cheapest_first(runs, including, using):
            if _cpu_time() > deadline:
                return Outcome(Status.CUT_SHORT)
            try:
                runtime.load(run.variants)
            except RuntimeError:
                return Outcome(Status.INVALID)
            try:
                failures = run_case(CASES[run.case], runtime, run.precision).failures
            except Exception as error:
                return Outcome(Status.ERROR, f"{run.case}, {run.precision}: {error!r}")
            if failures:
                name, check = failures[0]
                what = check.detail.rpartition("; ")[2] if name.endswith(LAUNCH) else name
                return Outcome(Status.CAUGHT, f"{run.case}, {run.precision}: {what}")
    return Outcome(Status.SURVIVED)


def cheapest_first(
    runs: Sequence[Run], including: set[Variant], using: set[Variant]
) -> Iterator[Run]:
    """The runs that have the mutant, with those that use its line before the others."""
    left, uncompiled = [run for run in runs if run.variants & including], set(including)

    def cost(run: Run) -> tuple[bool, float]:
        return not run.variants & using, run.seconds + COMPILE_S * len(run.variants & uncompiled)

    while left:
        left.remove(run := min(left, key=cost))
        uncompiled -= run.variants
        yield run


def _cpu_time() -> float:
    """The seconds of this process and of its compilers."""
    return sum(os.times()[:4])
