"""An audit: a sample of a real step's ops, checked on the CPU while the device goes on."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from threading import Event
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from gradgate.gpu.graph.program import Call, Program
from gradgate.gpu.model import EMBEDDING, HEAD
from gradgate.gpu.sampler import Sampler
from gradgate.oracle.spec.config import ModelConfig, Precision
from gradgate.parity.audit.saved import Recorder, SavedCase
from gradgate.parity.compare import bounds, kinds
from gradgate.parity.compare.metric import Check
from gradgate.parity.compare.sampling import SOME_TOKENS
from gradgate.parity.gate.conditioning import rounded_checks
from gradgate.parity.gate.locations import Location
from gradgate.parity.gate.replay import Replay, Result, Verdict
from gradgate.parity.gate.snapshot import ANY_ZERO, Snapshot, evaluate, is_real, judge
from gradgate.parity.gate.watching import Watched
from gradgate.parity.report.diagnosis import diagnose
from gradgate.parity.report.layers import layers_of
from gradgate.parity.spec.reference import Expected

# A sum over all tokens needs whole tensors. Small ones are checked in every call, and larger ones
# in one call of each form. The largest wait for one turn in so many, or an audit of all layers.
SMALL_SUM_BYTES, LARGEST_SUM_BYTES, THOROUGH_TURNS = 1 << 20, 1 << 30, 8

Place = tuple[int, int]  # a layer, and a call among the head's or the update's


@dataclass(frozen=True)
class Findings:
    """What an audit found in so many `calls`. `error` is the largest that it accepted.

    So many results were `unjudged`: rounding alone could change them wholly, or the run diverged.
    `ops` and `layers` are those of the calls. It had its verdict after `total_s`.
    If it failed, `case` is the first call that did.
    """

    error: float
    calls: int
    unjudged: int
    ops: frozenset[str]
    layers: frozenset[str]
    total_s: float
    case: SavedCase | None = None


class Audit(Replay):
    """Checks one step, which is called `step`; an engine takes it as `auditor`.

    Without a `turn` it checks every call. With one, it checks each form of call in one of the
    layers that have it, and the next turn takes the next. The `seed` picks the sample.
    """

    _fewest_apart, _rounded_dtype = 1 << 19, np.float32

    def __init__(
        self, config: ModelConfig | None, step: str, turn: int | None = None, seed: int = 0
    ) -> None:
        super().__init__(SOME_TOKENS, ANY_ZERO, config)
        self._name, self._turn, self._seed = step, turn, seed
        self._watched: list[tuple[Location, SavedCase]] = []
        self._reconsidered: list[Check] = []
        self._unjudged: list[Check] = []
        self._small_ones, self._until_done = ThreadPoolExecutor(1), ExitStack()
        self._started = self._blocking_s = self._ended = 0.0

    def __call__(self, program: Program) -> None:
        program.runtime.synchronize()  # so that earlier work is not on the audit's clock
        started, self._steps = time.perf_counter(), iter([self._name])
        if not self._started and program.runtime.name == "cuda":  # the emulator's matmuls use BLAS
            self._until_done.enter_context(threadpool_limits(1, "blas"))
        self._started, self._recorder = self._started or started, Recorder(program)
        self._small_ones.submit((launched := Event()).wait)
        try:
            super().__call__(program)
        finally:
            del self._recorder  # and with it the program
            launched.set()
        self._blocking_s += time.perf_counter() - started

    @property
    def is_done(self) -> bool:
        return all(verdict.done() for verdict in self._pending)

    def checks(self) -> list[Check]:
        with self._until_done:
            return super().checks()

    def groups(self) -> dict[str, list[Check]]:
        """The checks by kind. Waits for the references."""
        groups = {kinds.OPS: self.checks()}
        return groups | ({kinds.EXCUSED: self._reconsidered} if self._reconsidered else {})

    def findings(self) -> Findings:
        """Waits for the references."""
        with self._until_done:
            checks = [check for verdict in self._pending for check in verdict.result()[1]]
        origins = [location.origin for location, _ in self._watched]
        case = None
        for snapshot, failed in self.departures()[:1]:
            noted = next(x for location, x in self._watched if location is snapshot.location)
            case = noted.with_sample(snapshot, str(diagnose({kinds.OPS: failed}, ())))
        return Findings(
            max((x.error for x in (*checks, *self._reconsidered) if x.passed), default=0),
            len(origins),
            len(self._unjudged),
            frozenset(origin.op for origin in origins),
            frozenset(origin.layer for origin in origins) - {"", EMBEDDING, HEAD},
            max(self._ended - self._started, self._blocking_s),
            case,
        )

    def _wanted(self, calls: Sequence[Call], placed: Sequence[Location]) -> Iterator[bool]:
        order = layers_of(self._config) if self._config else ()
        ranks = {layer: rank for rank, layer in enumerate(order)}
        keys, counts, places = [], Counter[object](), defaultdict[object, set[Place]](set)
        for call, location in zip(calls, placed, strict=True):
            form, rank = (call.phase, call.form), ranks.get(location.origin.layer, -1)
            counts[form, rank] += 1
            # The head's slices, and the update's matrices and iterations, take turns as layers do.
            place = rank, counts[form, rank] * (call.phase in ("head", "update"))
            places[form].add(place)
            keys.append((form, place, counts[form, rank]))
        for form, place, count in keys:
            turns = sorted(places[form])
            is_due = self._turn is None or place == turns[self._turn % len(turns)]
            yield is_due and self._is_new((form, place, count))

    def _watch(self, sampler: Sampler, call: Call, location: Location) -> list[Snapshot]:
        watched = Watched(sampler, call, location, self._sampled, self._seed)
        self._watched.append((location, self._recorder.note(call)))
        self._focus(watched)
        nbytes = watched.summed_bytes if watched.sums else 0
        is_thorough = self._turn is None or self._turn % THOROUGH_TURNS == THOROUGH_TURNS - 1
        most = LARGEST_SUM_BYTES if is_thorough else LARGEST_SUM_BYTES // THOROUGH_TURNS
        is_first = nbytes <= most and self._is_new(("sums", call.form))
        return watched.snapshots(with_sums=nbytes <= SMALL_SUM_BYTES or is_first)

    def _submit_small(
        self, function: Callable[..., Result], /, *arguments: Any, **named: Any
    ) -> Future[Result]:
        """Runs it in one thread, once the whole program has been launched."""
        return self._small_ones.submit(function, *arguments, **named)

    def _focus(self, watched: Watched) -> None:
        watched.include_outliers()

    def _compare(
        self, snapshot: Snapshot, rounded: Future[Expected] | None, precision: Precision
    ) -> Verdict:
        checks = super()._compare(snapshot, rounded, precision)[1]
        doubted = [check for check in checks if not check.passed]
        failed, explained = {x.name: x for x in doubted if not x.void}, []
        if failed and not _has_diverged(snapshot):
            with np.errstate(all="ignore"):
                explained = _reconsider(snapshot, failed, precision)
        else:
            failed = {}
        explained = [x for x in explained if x.bound <= bounds.ROUNDED_CEILING]
        judged = {*failed, *(x.name for x in explained)}
        self._reconsidered.extend(explained)
        self._unjudged.extend(x for x in doubted if x.name not in judged)
        self._ended = time.perf_counter()
        return snapshot if failed else None, [*failed.values(), *(c for c in checks if c.passed)]


def _reconsider(snapshot: Snapshot, failed: dict[str, Check], precision: Precision) -> list[Check]:
    """Takes from `failed` the checks that rounding explains, and returns them with their bounds.

    One rounding of the oracle says little of a sample in which a few terms dominate, so it is
    rounded in many ways, in float32 as the kernels compute. The margin is the gate's.
    """
    explained = []
    for own_checks in _stand_ins(snapshot, precision):
        for own in own_checks:
            if own.name in failed and not np.isfinite(own.error):  # float32 overflows
                del failed[own.name]
            elif own.name in failed and failed[own.name].error < bounds.MARGIN * own.error:
                bound, shown = (
                    bounds.MARGIN * own.error,
                    f"the rounded oracle errs by {own.error:.1e}",
                )
                explained.append(replace(failed.pop(own.name), bound=bound, detail=shown))
        if not failed or not own_checks:
            break
    return explained


def _stand_ins(snapshot: Snapshot, precision: Precision) -> Iterator[list[Check]]:
    """The checks of results that err as a right kernel may."""
    exact = evaluate(snapshot)
    if drift := snapshot.reference.drift:
        drifted = {name: np.asarray(exact[name]) + x for name, x in drift(snapshot.inputs).items()}
        yield judge(replace(snapshot, written=drifted), exact, {}, ANY_ZERO)
    for draw in range(bounds.EXCUSE_DRAWS):
        yield rounded_checks(snapshot, exact, precision, draw)


def _has_diverged(snapshot: Snapshot) -> bool:
    """Whether an input is beyond what float32 can compute with, which is no fault of this op."""
    outputs = snapshot.written.keys() | snapshot.left_out  # which may start as NaN
    sizes = ((name, np.abs(x.astype(float))) for name, x in snapshot.inputs.items() if is_real(x))
    return any(
        (size > bounds.DIVERGED).any() or (name not in outputs and np.isnan(size).any())
        for name, size in sizes
    )
