"""Runs the hard cases that the files in `parity.ops` declare."""

from dataclasses import dataclass

from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.runtimes.base import Runtime
from gradgate.oracle.spec.config import Precision
from gradgate.parity.compare import kinds
from gradgate.parity.gate.replay import Replay
from gradgate.parity.gate.variants import Case, Forced, InFp8
from gradgate.parity.report.results import CaseResult
from gradgate.parity.spec.case import OpCase


@dataclass(frozen=True)
class Replayed:
    """An op's case as a case of the gate: each op that it records is held to its reference."""

    case: OpCase

    @property
    def name(self) -> str:
        return self.case.name

    def run(self, runtime: Runtime, precision: Precision, seed: int = 0) -> CaseResult:
        replay = Replay()
        for program in self.case.programs(runtime, precision, seed):
            run_once(program, replay)
        checks = replay.checks() + self.case.other_checks(runtime, precision)
        return CaseResult(self.name, precision, {kinds.OPS: checks})


def gate_case(case: OpCase) -> Case:
    """The case replayed on the kernels that it asks for."""
    replayed = Replayed(case)
    own = InFp8(replayed) if case.fp8 else replayed
    return own if case.hopper is None else Forced(own, case.hopper, case.processors)
