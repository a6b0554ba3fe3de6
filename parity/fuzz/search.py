"""Lets Hypothesis look for a trial that fails, and shrink it."""

import contextlib
import math
import random
import time
from collections.abc import Callable, Sequence
from itertools import count

import hypothesis
from hypothesis import strategies
from hypothesis.errors import NoSuchExample

from gradgate.gpu.runtimes.base import Runtime
from gradgate.parity.compare import bounds, kinds
from gradgate.parity.compare.metric import Check
from gradgate.parity.fuzz.report import Failure, FuzzReport, Tally
from gradgate.parity.fuzz.subjects import THRICE_AS_OFTEN, draw_trial, run_trial
from gradgate.parity.fuzz.trial import Trial
from gradgate.parity.gate.variants import can_run_hopper
from gradgate.parity.report.results import CaseResult
from gradgate.parity.spec.strategies import Draw

# A subject's trials in each round. The first are few, so that a short run reaches every subject.
ROUNDS = (3, 6, 12, 24)
SHRINKING_SECONDS = 120

# Hypothesis likes to draw the numbers that it finds in the project's sources, so any edit would
# change a seed's cases. Counted from here, an index meets none of them, and all are equally likely.
FIRST_INDEX = 7**21

SETTINGS = hypothesis.settings(
    database=None,
    deadline=None,
    derandomize=False,
    phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    verbosity=hypothesis.Verbosity.quiet,
)


@strategies.composite
def trials_of(draw: strategies.DrawFn, name: str, has_hopper: bool) -> Trial:
    def index_below(n: int) -> int:
        return draw(strategies.integers(FIRST_INDEX, FIRST_INDEX + n - 1)) - FIRST_INDEX

    return draw_trial(name, Draw(index_below), has_hopper)


class Search:
    """A run of the fuzzer. The subjects take turns, and one that has failed is left out.

    `keep` saves a failing trial and returns its file's name. `progress` is told the counts so far.
    """

    def __init__(
        self,
        runtime: Runtime,
        subjects: Sequence[str],
        keep: Callable[[Trial], str],
        seed: int = 0,
        progress: Callable[[str], None] = lambda counts: None,
    ) -> None:
        self._runtime, self._keep, self._progress = runtime, keep, progress
        self._report = FuzzReport(runtime, seed, {name: Tally() for name in subjects})
        self._seen: set[str] = set()
        self._stopped = False

    def run(self, seconds: float = math.inf, cases: float = math.inf) -> FuzzReport:
        """Fuzzes until either limit is reached, or until Ctrl-C."""
        report, start = self._report, time.monotonic()

        def is_over() -> bool:
            report.seconds = time.monotonic() - start
            all_failed = len(report.failures) == len(report.tallies)
            return self._stopped or all_failed or report.seconds > seconds or report.cases >= cases

        turns = ((number, name) for number in count() for name in report.tallies)
        for number, name in turns:
            if is_over():
                break
            if not report.tallies[name].failure:
                self._round(name, number, is_over)
        return report

    def _round(self, name: str, number: int, is_over: Callable[[], bool]) -> None:
        failing: dict[str, tuple[Trial, CaseResult]] = {}  # the smallest is the last
        tally, give_up = self._report.tallies[name], math.inf

        def fails(trial: Trial) -> bool:
            """Whether the trial fails. Hypothesis may ask twice, and gets the same answer."""
            nonlocal give_up
            key = trial.fingerprint
            if key in failing:
                failing[key] = failing.pop(key)
                return True
            spent = time.monotonic() > give_up if failing else is_over()
            if key in self._seen or spent or self._stopped:
                return False
            self._seen.add(key)
            result = self._attempt(trial)
            if not failing:
                tally.count(result)
                give_up = time.monotonic() + SHRINKING_SECONDS
            if not result.passed:
                failing[key] = trial, result
            self._progress(f"{self._report}; {'shrinking' if failing else 'fuzzing'} {name}")
            return not result.passed

        trials = ROUNDS[min(number, len(ROUNDS) - 1)] * (3 if name in THRICE_AS_OFTEN else 1)
        settings = hypothesis.settings(SETTINGS, max_examples=trials)
        source = random.Random(f"{self._report.seed} {name} {number}")
        strategy = trials_of(name, can_run_hopper(self._runtime, "fast"))
        try:
            with contextlib.suppress(NoSuchExample):
                hypothesis.find(strategy, fails, settings=settings, random=source)
        except KeyboardInterrupt:
            self._stopped = True
        if failing:
            trial, result = failing.popitem()[1]
            tally.failure = Failure(trial, result, self._keep(trial))

    def _attempt(self, trial: Trial) -> CaseResult:
        """Runs a trial. An exception is a failure, and one that breaks the GPU ends the run."""
        try:
            return run_trial(self._runtime, trial)
        except Exception as error:
            check = Check("exception", math.inf, bounds.GATE, f"{type(error).__name__}: {error}")
            try:
                self._runtime.synchronize()
            except Exception:
                self._stopped = True
            return CaseResult(trial.subject, trial.precision, {kinds.OPS: [check]})
