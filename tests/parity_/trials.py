"""Trials for the fuzzer's tests."""

import random

from gradgate.parity.compare import kinds
from gradgate.parity.fuzz.subjects import SUBJECTS, draw_trial, run_trial
from gradgate.parity.fuzz.trial import Trial
from gradgate.parity.spec.strategies import Draw


def simplest(subject, precision="strict", **changes):
    return Trial(subject, precision, {**SUBJECTS[subject].strategy(Draw(lambda n: 0)), **changes})


def drawn(subject, seed, precision="strict"):
    return Trial(
        subject, precision, SUBJECTS[subject].strategy(Draw(random.Random(seed).randrange))
    )


def drawn_whole(subject, seed, **options):
    """With its precision and its variants."""
    return draw_trial(subject, Draw(random.Random(seed).randrange), **options)


def misses(runtime, trial):
    """The checks that fail or need an excuse."""
    result = run_trial(runtime, trial)
    excused = [check.name for check in result.groups.get(kinds.EXCUSED, ())]
    return [name for name, _ in result.failures] + excused
