"""Runs a program op by op, and holds each op to its reference on the inputs it really received."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, count
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from gradgate.gpu.graph.program import Call, Program
from gradgate.gpu.runtimes.base import KernelFault
from gradgate.gpu.segments import segment_starts
from gradgate.gpu.tensor import Tensor
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import ModelConfig
from gradgate.parity.compare import bounds, sampling
from gradgate.parity.compare.kinds import LAUNCH
from gradgate.parity.compare.metric import Check, Origin, to_bfloat16
from gradgate.parity.gate.locations import Location, flatten, locations
from gradgate.parity.gate.snapshot import Snapshot, evaluate, judge
from gradgate.parity.ops import REFERENCES
from gradgate.parity.spec.reference import Expected

WORKERS = min(os.cpu_count() or 1, 8)
# A smaller reference mostly holds the GIL, for which each launch and copy would then wait.
FEWEST_ELEMENTS_APART = 1 << 18

Result = TypeVar("Result")

# A call's checks. Its snapshot is kept only if one of them failed.
Verdict = tuple[Snapshot | None, list[Check]]

# What a replay had found when a fault ended it, the fault included.
_INTERRUPTED: WeakKeyDictionary[KernelFault, list[Check]] = WeakKeyDictionary()


class Replay:
    """Checks each op of the programs that it is called with; an engine takes it as `inspector`.

    Large references run in other threads while the program goes on.

    If `sampled`, each distinct form of call is checked once, on the entries that
    `compare.sampling` picks. `zeros` are patterns of the "op.result" names that the case declares
    may be zero by structure. With the model's `config`, each call's layer is named.
    """

    def __init__(
        self, sampled: bool = False, zeros: Sequence[str] = (), config: ModelConfig | None = None
    ) -> None:
        self._sampled, self._zeros, self._config = sampled, zeros, config
        self._steps: Iterator[str] = chain([""], (f"run {number}" for number in count(2)))
        self._pool = ThreadPoolExecutor(WORKERS)
        self._pending: list[Future[Verdict]] = []
        self._seen: set[object] = set()
        self.selections: list[Array] = []  # MoBA's choices, in the order they were made

    def __call__(self, program: Program) -> None:
        step = "" if program.phase == "loading" else next(self._steps, "")
        placed = locations(program, step, self._config, self._sampled)
        for call, location in zip(program.calls, placed, strict=True):
            try:
                self._replay(program, call, location)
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

    def _replay(self, program: Program, call: Call, location: Location) -> None:
        for buffer in call.fresh:
            program.runtime.poison(buffer)
        if self._sampled and call.form in self._seen:
            _run(program, call)
            return
        self._seen.add(call.form)
        snapshot = self._watch(program, call, location)
        if call.name == "moba_select":
            self.selections.append(snapshot.written["out"])
        self._judge(snapshot, program.precision == "fast")

    def _watch(self, program: Program, call: Call, location: Location) -> Snapshot:
        reference, arguments = REFERENCES[call.name], flatten(call.arguments)
        axes = reference.axes(arguments) if callable(reference.axes) else reference.axes
        batch = arguments["positions"].shape[0] if "positions" in arguments else 1
        heads = {name: arguments[name] for name in ("N", "group") if name in arguments}
        geometry = sampling.HeadLayout(batch, **heads)

        def labels(name: str) -> list[str]:
            return axes.get(name, axes.get("*", "")).split()

        def fetch(name: str, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            sampled = labels(name) if self._sampled else []
            return sampling.fetch(program.runtime, value, sampled, geometry)

        wanted = [name for name in reference.parameters if name in arguments]
        inputs = {name: fetch(name, arguments[name]) for name in wanted}
        _run(program, call)
        written = {
            name: fetch(name, tensor)
            for name, tensor in _written(call, arguments).items()
            if name not in reference.internal
        }
        return Snapshot(call.name, inputs, written, labels, geometry, location)

    def _judge(self, snapshot: Snapshot, fast: bool) -> None:
        values = chain(snapshot.inputs.values(), snapshot.written.values())
        elements = sum(x.size for x in values if isinstance(x, np.ndarray))
        submit = self._pool.submit if elements >= FEWEST_ELEMENTS_APART else _at_once
        rounded = None
        if fast and "rounding" in REFERENCES[snapshot.op].parameters:
            rounded = submit(evaluate, snapshot, rounding=to_bfloat16)
        # Jobs start in order, so `rounded` is under way before this one can wait for it.
        self._pending.append(submit(self._compare, snapshot, rounded))

    def _compare(self, snapshot: Snapshot, rounded: Future[Expected] | None) -> Verdict:
        exact = evaluate(snapshot)
        checks = judge(snapshot, exact, rounded.result() if rounded else {}, self._zeros)
        return None if all(check.passed for check in checks) else snapshot, checks


def checks_until(fault: KernelFault) -> list[Check] | None:
    """The checks of the replay that the fault ended, if any, and last a failed one for itself."""
    return _INTERRUPTED.get(fault)


def _fault_check(fault: KernelFault, origin: Origin) -> Check:
    return Check(
        f"{origin.op}.{LAUNCH}", math.inf, bounds.GATE, f"{origin}; {fault}", origin=origin
    )


def _at_once(function: Callable[..., Result], /, *arguments: Any, **named: Any) -> Future[Result]:
    future = Future[Result]()
    future.set_result(function(*arguments, **named))
    return future


def _run(program: Program, call: Call) -> None:
    for launch in call.launches:
        program.runtime.run(launch)


def _written(call: Call, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    """The results and arguments that the call's launches may write."""
    targets = [tensor for launch in call.launches for tensor, writes in launch.accesses() if writes]
    named = {name: x for name, x in arguments.items() if name != "add"} | call.results
    return {name: x for name, x in named.items() if isinstance(x, Tensor) and x in targets}
