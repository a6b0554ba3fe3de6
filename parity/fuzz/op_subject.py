"""What all fuzzed ops share: the replay, the excuses and the finite differences."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.ops.spans import SPANS, longest_span
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import FLOAT32, INT32, DType, Tensor
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import Batch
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
from gradgate.parity.fuzz.dice import Dice
from gradgate.parity.fuzz.differences import Arrays, check_slopes
from gradgate.parity.fuzz.trial import Groups, Inputs
from gradgate.parity.gate.cases import PRECISIONS
from gradgate.parity.gate.replay import Replay
from gradgate.parity.gate.snapshot import Snapshot, evaluate, is_real, judge
from gradgate.parity.references import REFERENCES
from gradgate.parity.references.registry import Versus

# Zero keys, ignored targets and single tokens make many results zero.
ANY_ZERO = ("*",)


class Uploads:
    """A trial's arrays on the device. An optional one that the trial lacks is None."""

    def __init__(self, p: Program, inputs: Inputs) -> None:
        self._p, self._inputs = p, inputs

    def real(self, name: str) -> Any:
        return self._upload(name, self._p.real)

    def float32(self, name: str) -> Any:
        return self._upload(name, FLOAT32)

    def indices(self, name: str, limit: int, least: int = 0) -> Tensor:
        """The kernels trust their indices, and these may come from a file."""
        if not least <= self._inputs[name].min() <= self._inputs[name].max() < limit:
            raise ValueError(f"{name} must lie from {least} to {limit - 1}")
        return self._p.runtime.tensor(self._inputs[name], INT32)

    def positions(self) -> Tensor:
        given = self._inputs["positions"]
        checked = Batch.of(1, np.zeros_like(given), positions=given).positions
        return self._p.runtime.tensor(checked, INT32)

    def span(self) -> int:
        """The trial's, or the longest that this card holds: it may have been drawn on another."""
        return min(int(self._inputs.get("span", SPANS[-1])), longest_span(self._p))

    def _upload(self, name: str, dtype: DType) -> Tensor | None:
        return self._p.runtime.tensor(self._inputs[name], dtype) if name in self._inputs else None


class OpSubject(ABC):
    """Inputs carry the names of the references' parameters.

    For the finite differences, `op` names the references `op`_forward and `op`_backward.
    `upstream` maps the forward's results to their gradients among the inputs, and `gradients` the
    forward's inputs to the backward's results. `addends` are what the backward only adds to.
    """

    precisions = PRECISIONS
    op: str = ""
    upstream: ClassVar[Mapping[str, str]] = {}
    gradients: ClassVar[Mapping[str, str]] = {}
    addends: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def draw(self, dice: Dice) -> Inputs: ...

    @abstractmethod
    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        """The forward and the backward pass."""

    def check(self, runtime: Runtime, precision: Precision, inputs: Inputs) -> Groups:
        p, replay = Program(runtime, precision), Replay(zeros=ANY_ZERO)
        self.record(p, Uploads(p, inputs), inputs)
        run_once(p, replay)
        wide = {name: _converted(x, np.float64) for name, x in inputs.items()}
        return replayed(replay, precision) | {kinds.DIFFERENCES: self.differences(wide)}

    def differences(self, x: Inputs) -> list[Check]:
        if not self.op:
            return []

        def terms(inputs: Arrays) -> Array:
            out = expected(f"{self.op}_forward", inputs)
            weighted = [out[y] * x[dy] for y, dy in self.upstream.items() if y in out and dy in x]
            return np.concatenate([term.ravel() for term in weighted])

        alone = {name: value for name, value in x.items() if name not in self.addends}
        d = expected(f"{self.op}_backward", alone | {"accumulate": False})
        return check_slopes(
            terms, x, {n: d[dn] for n, dn in self.gradients.items() if n in x and dn in d}
        )


def expected(op: str, inputs: Inputs) -> dict[str, Any]:
    """A reference's results. It gets None for what the inputs lack."""
    reference = REFERENCES[op]
    return dict(reference.function(**{name: inputs.get(name) for name in reference.parameters}))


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
    """The reference in float32, rounded where the op declares it, takes the kernel's place."""
    reference = REFERENCES[snapshot.op]
    if reference.as_stored or snapshot.op == "moba_select":  # codes and choices have no excuse
        return []
    declares = "rounding" in reference.parameters
    extra = {"rounding": rounding_to(OPERAND_BITS[precision], draw)} if declares else {}
    nudge = rounding_to(SPLIT_BITS if declares and precision == "strict" else FLOAT32_BITS, draw)
    narrow = {name: _converted(x, FLOAT32) for name, x in snapshot.inputs.items()}
    inputs = {name: nudge(x) if is_real(x) else x for name, x in narrow.items()}
    own = evaluate(replace(snapshot, inputs=inputs), FLOAT32, **extra)
    written = {
        name: _stored(x.expected if isinstance(x, Versus) else x, snapshot.written[name].dtype)
        for name, x in own.items()
    }
    return judge(replace(snapshot, written=written), exact, {}, ANY_ZERO)


def _stored(x: Array, dtype: DType) -> Array:
    """A GPU flushes what is below float32's normal numbers to zero."""
    return np.where(np.abs(x) < np.finfo(FLOAT32).tiny, 0, x).astype(dtype)


def _converted(x: Any, dtype: Any) -> Any:
    return x.astype(dtype) if is_real(x) else x
