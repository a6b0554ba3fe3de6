"""Checks a fuzzed op: its replay, the excuses for ill-conditioned inputs, and its oracle."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.runtimes.base import Runtime
from gradgate.oracle.spec.config import Precision
from gradgate.parity.compare import kinds
from gradgate.parity.compare.metric import Check
from gradgate.parity.fuzz.trial import Groups
from gradgate.parity.gate.cases import PRECISIONS
from gradgate.parity.gate.conditioning import (
    excuse,
    rounded_checks,
)
from gradgate.parity.gate.replay import Replay
from gradgate.parity.gate.snapshot import ANY_ZERO, evaluate, is_real
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, OpSubject


@dataclass(frozen=True)
class FuzzedOp:
    """An op's own subject, with the checks that the fuzzer makes of every op."""

    op: OpSubject

    @property
    def precisions(self) -> tuple[Precision, ...]:
        return ("fp8",) if self.op.fp8 else PRECISIONS

    def strategy(self, draw: Draw) -> Inputs:
        return self.op.strategy(draw)

    def check(self, runtime: Runtime, precision: Precision, inputs: Inputs) -> Groups:
        replay, inputs = Replay(zeros=ANY_ZERO), self.op.upgraded(inputs)
        for program in self.op.programs(runtime, precision, inputs):
            run_once(program, replay)
        wide = {name: _converted(x, np.float64) for name, x in inputs.items()}
        return replayed(replay, precision) | {kinds.DIFFERENCES: self.op.differences(wide)}


def replayed(replay: Replay, precision: Precision) -> Groups:
    """The replay's checks, with the excused ones set apart."""
    failed, excused = list[Check](), list[Check]()
    for snapshot, checks in replay.departures():
        rounded = partial(rounded_checks, snapshot, evaluate(snapshot), precision)
        left, forgiven = excuse(checks, rounded)
        failed, excused = failed + left, excused + forgiven
    passed = [check for check in replay.checks() if check.passed]
    return {kinds.OPS: failed + passed, kinds.EXCUSED: excused}


def _converted(x: Any, dtype: Any) -> Any:
    return x.astype(dtype) if is_real(x) else x
