"""Draws mutants and tries them side by side. Outcomes are cached, so a stopped run resumes."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, product
from typing import TypeVar
from unittest import mock

from rich.console import Console
from rich.progress import track

from gradgate.gpu.runtimes.emulated import EmulatedRuntime
from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.gate.cases import CASES, PRECISIONS
from gradgate.parity.gate.variants import applies
from gradgate.parity.mutants.cache import cached, gate_digest
from gradgate.parity.mutants.isolation import CrashError, isolated
from gradgate.parity.mutants.mutant import Mutant
from gradgate.parity.mutants.mutator import sample
from gradgate.parity.mutants.report import MutantReport
from gradgate.parity.mutants.survey import compiled_lines, surveyed
from gradgate.parity.mutants.survivors import REVIEWS
from gradgate.parity.mutants.trial import Outcome, Status, trial
from gradgate.parity.planted.run import ONE_THREAD

REVIEWED_S = 4  # of CPU time for a known survivor; any other mutant meets the whole gate

Item = TypeVar("Item")
Result = TypeVar("Result")


def run_mutants(count: int, seed: int, console: Console, names: Sequence[str] = ()) -> MutantReport:
    """Tries the seed's first `count` mutants that compile, and prints the report.

    With `names`, it draws only those whose names begin with one of them.
    """
    mutants = sample(seed)
    for name in names:
        if not any(mutant.name.startswith(name) for mutant in mutants):
            raise GradgateError(f"No mutant's name begins with {name!r}; try a file, as wkv.cu.")
    drawn = (mutant for mutant in mutants if mutant.name.startswith(tuple(names) or ""))
    runtime, outcomes = EmulatedRuntime(), dict[Mutant, Outcome]()
    with mock.patch.dict(os.environ, ONE_THREAD):
        gate = Gate(runtime, list(CASES), console)
        while batch := list(islice(drawn, count)):
            tried = dict(_each(gate.outcome, batch, "Mutating", console))
            count -= sum(outcome.status != Status.INVALID for outcome in tried.values())
            outcomes |= tried
    report = MutantReport(runtime, seed, outcomes)
    report.print(console)
    return report


class Gate:
    """The cases that mutants are tried on. Making it runs each of them without a mutant."""

    def __init__(self, runtime: EmulatedRuntime, cases: Sequence[str], console: Console) -> None:
        key = gate_digest(), runtime.toolchain
        pairs = [(c, p) for c, p in product(cases, PRECISIONS) if applies(CASES[c], runtime, p)]
        runs = _each(
            lambda pair: cached([*key, *pair], isolated, surveyed, *pair), pairs, "Cases", console
        )
        self._key, self._runs = [*key, *cases], [run for _, run in runs]
        variants = list({variant for run in self._runs for variant in run.variants})
        self._lines = dict(_each(compiled_lines, variants, "Lines", console))
        self._sources = {variant: variant.source() for variant in variants}

    def outcome(self, mutant: Mutant) -> Outcome:
        seconds = REVIEWED_S if mutant.name in REVIEWS else math.inf
        return cached([*self._key, mutant.edit.new, str(seconds)], self._try, mutant, seconds)

    def _try(self, mutant: Mutant, seconds: float) -> Outcome:
        place, opening = (mutant.file, mutant.line), f'#line 1 "{mutant.file}"'
        including = {variant for variant, source in self._sources.items() if opening in source}
        using = {variant for variant, lines in self._lines.items() if place in lines}
        try:
            return isolated(trial, mutant, self._runs, including, using, seconds)
        except CrashError:
            return Outcome(Status.CAUGHT, "the gate crashes")


def _each(
    function: Callable[[Item], Result], items: list[Item], title: str, console: Console
) -> Iterator[tuple[Item, Result]]:
    """Each item with its result. They are computed on all cores, with a progress bar."""
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        results = zip(items, pool.map(function, items), strict=True)
        quiet = not console.is_terminal
        yield from track(results, title, len(items), console=console, transient=True, disable=quiet)
    finally:
        pool.shutdown(cancel_futures=True)
