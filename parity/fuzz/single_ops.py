"""Checks a fuzzed op: its replay, the excuses for ill-conditioned inputs, and its oracle."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import FLOAT32, DType
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import Precision
from gradgate.parity.compare import kinds
from gradgate.parity.compare.metric import Check
from gradgate.parity.fuzz.conditioning import (
    FLOAT32_BITS,
    OPERAND_BITS,
    SPLIT_BITS,
    excuse,
    rounding_to,
)
from gradgate.parity.fuzz.trial import Groups
from gradgate.parity.gate.cases import PRECISIONS
from gradgate.parity.gate.replay import Replay
from gradgate.parity.gate.snapshot import Snapshot, evaluate, is_real, judge
from gradgate.parity.ops import REFERENCES
from gradgate.parity.spec.reference import Versus
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, OpSubject

# Zero keys, ignored targets and single tokens make many results zero.
ANY_ZERO = ("*",)


@dataclass(frozen=True)
class FuzzedOp:
    """An op's own subject, with the checks that the fuzzer makes of every op."""

    op: OpSubject
    precisions = PRECISIONS

    def strategy(self, draw: Draw) -> Inputs:
        return self.op.strategy(draw)

    def check(self, runtime: Runtime, precision: Precision, inputs: Inputs) -> Groups:
        replay = Replay(zeros=ANY_ZERO)
        for program in self.op.programs(runtime, precision, inputs):
            run_once(program, replay)
        wide = {name: _converted(x, np.float64) for name, x in inputs.items()}
        return replayed(replay, precision) | {kinds.DIFFERENCES: self.op.differences(wide)}


def replayed(replay: Replay, precision: Precision) -> Groups:
    """The replay's checks, with the excused ones set apart."""
    failed, excused = list[Check](), list[Check]()
    for snapshot, checks in replay.departures():
        rounded = partial(_rounded_checks, snapshot, evaluate(snapshot), precision)
        left, forgiven = excuse(checks, rounded)
        failed, excused = failed + left, excused + forgiven
    passed = [check for check in replay.checks() if check.passed]
    return {kinds.OPS: failed + passed, kinds.EXCUSED: excused}


def _rounded_checks(snapshot: Snapshot, exact: Any, precision: Precision, draw: int) -> list[Check]:
    """Checks the reference in the kernel's place: in float32, and rounded as the op declares."""
    reference = REFERENCES[snapshot.op]
    if reference.as_stored or snapshot.op == "moba_select":  # codes and choices have no excuse
        return []
    declares = "rounding" in reference.parameters
    extra = {"rounding": rounding_to(OPERAND_BITS[precision], draw)} if declares else {}
    nudge = rounding_to(SPLIT_BITS if declares and precision == "strict" else FLOAT32_BITS, draw)
    singles = {name: _converted(x, FLOAT32) for name, x in snapshot.inputs.items()}
    inputs = {name: nudge(x) if is_real(x) else x for name, x in singles.items()}
    own = evaluate(replace(snapshot, inputs=inputs), FLOAT32, **extra)
    written = {
        name: _stored(x.expected if isinstance(x, Versus) else x, snapshot.written[name].dtype)
        for name, x in own.items()
    }
    return judge(replace(snapshot, written=written), exact, {}, ANY_ZERO)


def _stored(x: Array, dtype: DType) -> Array:
    """The array as a GPU stores it, with float32's denormals flushed to zero."""
    return np.where(np.abs(x) < np.finfo(FLOAT32).tiny, 0, x).astype(dtype)


def _converted(x: Any, dtype: Any) -> Any:
    return x.astype(dtype) if is_real(x) else x
