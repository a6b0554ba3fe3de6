"""All ranks of a run, be they one or many, as the trainer on the first sees them: one model."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, cast

from gradgate.backends import Backend, BackendName, RunRequirements
from gradgate.distributed.ranks import Ranks
from gradgate.distributed.worker import Call, Worker
from gradgate.formats.weights import LazyWeights
from gradgate.oracle.spec.arrays import Array, Weights
from gradgate.oracle.spec.batch import Batch, Totals
from gradgate.oracle.spec.config import Precision
from gradgate.oracle.spec.engine import WEIGHT, Engine, StepReport
from gradgate.oracle.spec.group import Group
from gradgate.oracle.spec.nf4 import StoredWeights
from gradgate.oracle.spec.optimizers import Optimizer, OptimizerState
from gradgate.oracle.spec.parameters import trainable_table

if TYPE_CHECKING:
    from gradgate.parity.audit.step import Findings

P = ParamSpec("P")
Share = TypeVar("Share")
Answer = TypeVar("Answer")


class Coordinator:
    """Runs each call on every rank's worker. `signal` is one that another rank has received."""

    def __init__(self, ranks: Ranks) -> None:
        self.size = ranks.count
        self.signal: int | None = None
        self._ranks, self._own = ranks, Worker(ranks)
        self._prefetched: Sequence[Batch] | None = None

    def __str__(self) -> str:
        return f"{self.size} on {self._machines}, joined by {self.group}"

    @property
    def group(self) -> Group:
        return self._own.group

    @property
    def engine(self) -> Engine:
        """This rank's, for what needs no other: each rank has all the weights."""
        return self._own.engine

    @property
    def updates(self) -> int:
        """How many steps have been applied."""
        return self._own.engine.updates

    def open(self, name: BackendName, precision: Precision, tunes: bool) -> Backend:
        """Start every rank's back end, and return this rank's."""
        machines, sharers = zip(*self._all(Worker.open, name, precision, tunes), strict=True)
        count = len(set(machines))
        self._machines = f"{count} machines" if count > 1 else "this machine"
        if max(sharers) > 1:
            warnings.warn(
                f"{max(sharers)} ranks share a GPU, so the gradients pass through the host, which "
                "is slow; start one rank for each GPU.",
                stacklevel=2,
            )
        return self._own.backend

    def load(
        self,
        needs: RunRequirements,
        weights: Callable[[], StoredWeights],
        say: Callable[[str], None],
    ) -> None:
        """Plan the memory, pass the gate, and only then load the weights, which this rank reads."""
        self._own.say, most = say, -(-needs.micro_batches // self.size)
        self._all(Worker.check, replace(needs, micro_batches=most))
        self._first(Worker.build, weights())

    def restore(self, weights: Weights, state: OptimizerState) -> None:
        self._first(Worker.restore, {WEIGHT: weights, **state.moments}, state.updates)

    def step(
        self,
        batches: Sequence[Batch],
        optimizer: Optimizer,
        l2wrap: bool,
        upcoming: Callable[[], Sequence[Batch]] = tuple,
    ) -> StepReport:
        """Take one step. While the device works, the `upcoming` batches are sent ahead."""

        def prefetch() -> Sequence[Sequence[Batch]]:
            self._prefetched = None
            with suppress(Exception):  # it recurs after this step, which can then be saved
                self._prefetched = upcoming()
            return self._shares(self._prefetched or ())

        is_sent = batches is self._prefetched
        shares = [None] * self.size if is_sent else self._shares(batches)
        self._own.prefetch = prefetch
        return self._each(Worker.step, shares, optimizer, l2wrap, Totals.of(batches))[0]

    def audit_next_step(self, step: int, turn: int | None) -> None:
        """Have every rank audit its part of it: all layers, or those whose `turn` it is."""
        self._all(Worker.audit_next_step, step, turn)

    def audit_is_done(self) -> bool:
        return all(self._all(Worker.audit_is_done))

    def audit_findings(self) -> "list[Findings]":
        """Wait for each rank's findings. An error in one leaves all ranks able to save."""
        answers = self._all(Worker.audit_findings)
        if error := next((x for x in answers if isinstance(x, Exception)), None):
            raise error
        return cast("list[Findings]", answers)

    def losses(self, batches: Iterable[Batch]) -> Iterator[tuple[float, int]]:
        """Each batch's mean loss, and its number of trained targets."""
        return ((loss, batch.trained) for batch, loss in self._scored(Worker.loss, batches))

    def logprobs(self, batches: Iterable[Batch]) -> list[Array]:
        return [logprobs for _, logprobs in self._scored(Worker.logprobs, batches)]

    def trained_state(self) -> tuple[Weights, OptimizerState]:
        """The weights and the optimiser's state. Each tensor is fetched when it is asked for."""
        engine = self._own.engine

        def lazily(kind: str, names: Iterable[str]) -> Weights:
            readers = {name: partial(self._read, kind, name) for name in names}
            return cast(Weights, LazyWeights(readers))

        holders = engine.optimizer.holders(engine.config)
        moments = {kind: lazily(kind, names) for kind, names in holders.items()}
        return lazily(WEIGHT, trainable_table(engine.config)), OptimizerState(
            engine.updates, moments
        )

    def close(self) -> None:
        """Let every worker drop the model, and the other ranks end."""
        self._all(Worker.leave)

    def _shares(self, batches: Sequence[Batch]) -> list[Sequence[Batch]]:
        return [batches[rank :: self.size] for rank in range(self.size)]

    def _read(self, kind: str, name: str) -> Array:
        return cast(Array, self._all(Worker.read, kind, name)[0])

    def _scored(
        self, method: Callable[[Worker, Batch | None], Any], batches: Iterable[Batch]
    ) -> Iterator[tuple[Batch, Any]]:
        """Yield each batch with the method's result. The ranks take one batch each at a time."""
        remaining = iter(batches)
        while some := list(islice(remaining, self.size)):
            answers = self._each(method, [*some, *[None] * (self.size - len(some))])
            yield from zip(some, answers, strict=False)

    def _all(
        self, method: Callable[Concatenate[Worker, P], Answer], *same: P.args, **_: P.kwargs
    ) -> list[Answer]:
        """Every rank's worker calls the method with the same arguments -> their answers."""
        return self._ask([Call(method, same)] * self.size)

    def _first(self, method: Callable[..., None], tensors: object, *same: object) -> None:
        """Like `_all`, but only this rank gets the `tensors`, and sends each as it is needed."""
        self._each(method, [tensors, *[{}] * (self.size - 1)], *same)

    def _each(
        self,
        method: Callable[Concatenate[Worker, Share, P], Answer],
        shares: Sequence[Share],
        *same: P.args,
        **_: P.kwargs,
    ) -> list[Answer]:
        """Like `_all`, but each rank's first argument is its own of the `shares`."""
        return self._ask([Call(method, (share, *same)) for share in shares])

    def _ask(self, calls: Sequence[Call]) -> list[Any]:
        """Run one call on each rank, and return their results. The others are in `serve`."""
        self._ranks.meet()
        self._ranks.scatter([None, *calls[1:]])
        own = calls[0].method(self._own, *calls[0].arguments)
        others = self._ranks.gather(None)[1:]
        self.signal = next((signal for _, signal in others if signal), None)
        return [own, *(answer for answer, _ in others)]
