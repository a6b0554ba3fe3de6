"""Runs a program op by op, and holds each op to its reference on the inputs it really received."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from gpu.program import Call, Program
from gpu.tensor import BFLOAT16, Tensor
from oracle.spec.arrays import Array
from parity import bounds, sampling
from parity.metric import Check, compare, largest, to_bfloat16
from parity.references import REFERENCES
from parity.references.registry import Expected, Reference, Versus

WORKERS = min(os.cpu_count() or 1, 8)


@dataclass(frozen=True)
class Snapshot:
    """One call's inputs from before it ran, and what it wrote."""

    op: str
    place: str
    inputs: dict[str, Any]
    written: dict[str, Array]
    labels: Callable[[str], list[str]]
    geometry: sampling.Geometry


class Replay:
    """An engine's inspector. The references run in other threads while the program goes on.

    If `sampled`, each distinct form of call is checked once, on the entries that
    `parity.sampling` picks. `zeros` are patterns of the "op.result" names that the case declares
    may be zero by structure.
    """

    def __init__(self, sampled: bool = False, zeros: Sequence[str] = ()) -> None:
        self._sampled, self._zeros = sampled, zeros
        self._pool = ThreadPoolExecutor(WORKERS)
        self._pending: list[Callable[[], list[Check]]] = []
        self._seen: set[object] = set()
        self.selections: list[Array] = []  # MoBA's choices, in the order they were made

    def __call__(self, program: Program) -> None:
        for index, call in enumerate(program.calls):
            for buffer in call.fresh:
                program.runtime.poison(buffer)
            if self._sampled and call.form in self._seen:
                _run(program, call)
                continue
            self._seen.add(call.form)
            snapshot = self._watch(program, call, f"call {index} ({call.phase})")
            if call.name == "moba_select":
                self.selections.append(snapshot.written["out"])
            self._judge(snapshot, program.precision == "fast")

    def checks(self) -> list[Check]:
        """Waits for the references. Of each op's result: every failure, or else the worst call."""
        checks = [check for finish in self._pending for check in finish()]
        worst = {check.name: check for check in sorted(checks, key=lambda check: check.share)}
        names = dict.fromkeys(check.name for check in checks)
        failed = [check for check in checks if not check.passed]
        return failed + [worst[name] for name in names if worst[name].passed]

    def _watch(self, program: Program, call: Call, place: str) -> Snapshot:
        reference, arguments = REFERENCES[call.name], _flatten(call.arguments)
        axes = reference.axes(arguments) if callable(reference.axes) else reference.axes
        batch = arguments["positions"].shape[0] if "positions" in arguments else 1
        heads = {name: arguments[name] for name in ("N", "group") if name in arguments}
        geometry = sampling.Geometry(batch, **heads)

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
        return Snapshot(call.name, place, inputs, written, labels, geometry)

    def _judge(self, snapshot: Snapshot, fast: bool) -> None:
        reference, rounded = REFERENCES[snapshot.op], None
        if fast and "rounding" in reference.parameters:
            rounded = self._pool.submit(_evaluate, reference, snapshot, rounding=to_bfloat16)
        # Jobs start in order, so `rounded` is under way before this one can wait for it.
        self._pending.append(self._pool.submit(self._compare, snapshot, rounded).result)

    def _compare(self, snapshot: Snapshot, rounded: Future[Expected] | None) -> list[Check]:
        def split(results: Mapping[str, Any]) -> dict[str, Any]:
            arrays = {name: x for name, x in results.items() if not isinstance(x, Versus)}
            pieces = (
                sampling.parts(name, x, snapshot.labels(name), snapshot.geometry)
                for name, x in arrays.items()
            )
            return {name: x for name, x in results.items() if name not in arrays} | {
                name: part for piece in pieces for name, part in piece
            }

        expected = split(_evaluate(REFERENCES[snapshot.op], snapshot))
        written, calibration = split(snapshot.written), split(rounded.result() if rounded else {})
        checks = [
            Check(f"{snapshot.op}.{name}", np.inf, bounds.GATE, "only one side has this result")
            for name in sorted(expected.keys() ^ written.keys())
        ]
        for name in (name for name in expected if name in written):
            label, got, wanted = f"{snapshot.op}.{name}", written[name], expected[name]
            if not isinstance(wanted, Versus):
                wanted = Versus(wanted, bounds.GATE, self._scale(label, wanted, expected))
            if name in calibration:
                alone = calibration[name].astype(got.dtype)
                error = compare(label, alone, wanted.expected, wanted.bound, wanted.scale).error
                wanted = wanted._replace(bound=bounds.rounded_op_bound(error))
            got = got if wanted.got is None else wanted.got
            checks.append(compare(label, got, wanted.expected, wanted.bound, wanted.scale))
        return [replace(check, detail=f"{snapshot.place}; {check.detail}") for check in checks]

    def _scale(self, label: str, wanted: Array, expected: Mapping[str, Array]) -> float:
        """A declared zero is measured against the op's largest result, if that is not zero too."""
        if wanted.any() or not any(fnmatchcase(label, pattern) for pattern in self._zeros):
            return 0
        return max(sys.float_info.min, *map(largest, expected.values()))


def _run(program: Program, call: Call) -> None:
    for launch in call.launches:
        program.runtime.run(launch)


def _flatten(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a named tuple count as arguments."""
    flat: dict[str, Any] = {}
    for name, value in arguments.items():
        flat |= value._asdict() if isinstance(value, tuple) else {name: value}  # type: ignore[attr-defined]
    return flat


def _written(call: Call, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    """The results and arguments that the call's launches may write."""
    targets = [tensor for launch in call.launches for tensor, writes in launch.accesses() if writes]
    named = {name: x for name, x in arguments.items() if name != "add"} | call.results
    return {name: x for name, x in named.items() if isinstance(x, Tensor) and x in targets}


def _evaluate(reference: Reference, snapshot: Snapshot, **extra: Any) -> Expected:
    def widened(x: Any) -> Any:
        is_real = isinstance(x, np.ndarray) and (x.dtype.kind == "f" or x.dtype == BFLOAT16)
        return x.astype(np.float64) if is_real and not reference.as_stored else x

    if "written" in reference.parameters:
        extra["written"] = snapshot.written
    with np.errstate(all="ignore"):  # the comparison reports whatever is not finite
        inputs = {name: widened(x) for name, x in snapshot.inputs.items()}
        return reference.function(**inputs, **extra)
