"""Runs a program op by op, and holds each op to its reference on the inputs it really received."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import chain, count
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import DTypeLike

from gradgate.gpu.graph.program import Call, Program
from gradgate.gpu.runtimes.base import KernelFault
from gradgate.gpu.sampler import Sampler
from gradgate.gpu.segments import segment_starts
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import ModelConfig, Precision
from gradgate.parity.compare import bounds
from gradgate.parity.compare.kinds import LAUNCH
from gradgate.parity.compare.metric import Check, Origin, to_bfloat16
from gradgate.parity.gate.locations import Location, locations
from gradgate.parity.gate.snapshot import Snapshot, evaluate, judge
from gradgate.parity.gate.watching import Watched
from gradgate.parity.spec.reference import Expected

WORKERS = min(os.cpu_count() or 1, 8)
MOST_HELD_BYTES = 4 << 30  # of snapshots that wait for their references; then the program waits

Result = TypeVar("Result")

# A call's checks. Its snapshot is kept only if one of them failed.
Verdict = tuple[Snapshot | None, list[Check]]

# What a replay had found when a fault ended it, the fault included.
_INTERRUPTED: WeakKeyDictionary[KernelFault, list[Check]] = WeakKeyDictionary()


class Replay:
    """Checks each op of the programs that it is called with; an engine takes it as `inspector`.

    Large references run in other threads while the program goes on.

    If it is `sampled`, among those kinds of entries that `compare.sampling` names, it checks each
    distinct form of call once. `zeros` are patterns of the "op.result" names that the case declares
    may be zero by structure. With the model's `config`, segments are named.
    """

    # A smaller reference mostly holds the GIL, for which each launch and copy would then wait.
    _fewest_apart = 1 << 18
    _rounded_dtype: DTypeLike = np.float64

    def __init__(
        self, sampled: str = "", zeros: Sequence[str] = (), config: ModelConfig | None = None
    ) -> None:
        self._sampled, self._zeros, self._config = sampled, zeros, config
        self._steps: Iterator[str] = chain([""], (f"run {number}" for number in count(2)))
        self._pool = ThreadPoolExecutor(WORKERS)
        self._pending: list[Future[Verdict]] = []
        self._held: deque[tuple[Future[Verdict], int]] = deque()  # with their snapshots' bytes
        self._seen: set[object] = set()
        self.selections: list[Array] = []  # MoBA's choices, in the order they were made

    def __call__(self, program: Program) -> None:
        step = "" if program.phase == "loading" else next(self._steps, "")
        placed, sampler = list(locations(program, step)), Sampler(program.runtime)
        for call, location, wanted in zip(
            program.calls, placed, self._wanted(program.calls, placed), strict=True
        ):
            try:
                if not wanted:
                    call.run(program.runtime)
                    continue
                for buffer in call.fresh:
                    program.runtime.poison(buffer)
                for snapshot in self._watch(sampler, call, location):
                    self._judge(snapshot, program.precision)
            except KernelFault as fault:
                _INTERRUPTED[fault] = [*self.checks(), _fault_check(fault, location.origin)]
                raise

    def begin(self, step: str, micro_batches: int = 1, T: int = 1) -> None:
        """Names the step that the next programs belong to. T decides how many segments it has."""
        named = [f"{step}, micro-batch {number + 1}" for number in range(micro_batches)]
        named = named if micro_batches > 1 else [step]
        if self._config and (last := len(segment_starts(self._config, T))) > 1:
            there_and_back = [*range(1, last), *range(last, 0, -1)]
            named = [f"{name}, segment {number}" for name in named for number in there_and_back]
        self._steps = iter(named)

    def checks(self) -> list[Check]:
        """Every failed check of each op's result, or else its worst. Waits for the references."""
        checks = [check for verdict in self._pending for check in verdict.result()[1]]
        worst = {check.name: check for check in sorted(checks, key=lambda check: check.share)}
        names = dict.fromkeys(check.name for check in checks)
        failed = [check for check in checks if not check.passed]
        return failed + [worst[name] for name in names if worst[name].passed]

    def departures(self) -> list[tuple[Snapshot, list[Check]]]:
        """The calls that failed, in the order they ran, each with its failed checks."""
        return [
            (snapshot, [check for check in checks if not check.passed])
            for snapshot, checks in (verdict.result() for verdict in self._pending)
            if snapshot
        ]

    def _wanted(self, calls: Sequence[Call], placed: Sequence[Location]) -> Iterator[bool]:
        """For each call of a program in turn, whether it is checked."""
        for call in calls:
            yield not self._sampled or self._is_new(call.form)

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _watch(self, sampler: Sampler, call: Call, location: Location) -> list[Snapshot]:
        """Runs a call that is checked."""
        snapshots = Watched(sampler, call, location, self._sampled).snapshots()
        if call.name == "moba_select":
            self.selections.append(snapshots[0].written["out"])
        return snapshots

    def _judge(self, snapshot: Snapshot, precision: Precision) -> None:
        is_large = sum(x.size for x in snapshot.arrays) >= self._fewest_apart
        submit = self._pool.submit if is_large else self._submit_small
        rounded = None
        rounds = precision == "fast" and "rounding" in snapshot.reference.parameters
        if rounds and not snapshot.reference.rounds_little:
            rounded = submit(self._rounded, snapshot)
        # Jobs start in order, so `rounded` is under way before this one can wait for it.
        self._pending.append(verdict := submit(self._compare, snapshot, rounded, precision))
        if is_large:
            self._held = deque(held for held in self._held if not held[0].done())
            self._held.append((verdict, sum(x.nbytes for x in snapshot.arrays)))
            while sum(nbytes for _, nbytes in self._held) > MOST_HELD_BYTES:
                wait([self._held.popleft()[0]])

    def _submit_small(
        self, function: Callable[..., Result], /, *arguments: Any, **named: Any
    ) -> Future[Result]:
        future = Future[Result]()
        future.set_result(function(*arguments, **named))
        return future

    def _compare(
        self, snapshot: Snapshot, rounded: Future[Expected] | None, precision: Precision
    ) -> Verdict:
        exact = evaluate(snapshot)
        checks = judge(snapshot, exact, rounded.result() if rounded else {}, self._zeros)
        if snapshot.reference.rounds_little and not all(check.passed for check in checks):
            checks = judge(snapshot, exact, self._rounded(snapshot), self._zeros)
        return None if all(check.passed for check in checks) else snapshot, checks

    def _rounded(self, snapshot: Snapshot) -> Expected:
        return evaluate(snapshot, self._rounded_dtype, rounding=to_bfloat16)


def checks_until(fault: KernelFault) -> list[Check] | None:
    """The checks of the replay that the fault ended, if any, and last a failed one for itself."""
    return _INTERRUPTED.get(fault)


def _fault_check(fault: KernelFault, origin: Origin) -> Check:
    return Check(
        f"{origin.op}.{LAUNCH}", math.inf, bounds.GATE, f"{origin}; {fault}", origin=origin
    )
