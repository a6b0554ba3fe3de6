"""All ranks as the first one's trainer sees them: one model, which takes whole steps."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar, cast

import numpy as np

from gradgate.backends import Backend, BackendName, RunRequirements
from gradgate.distributed.ranks import Ranks
from gradgate.distributed.replica import Kind
from gradgate.distributed.worker import Call, Worker
from gradgate.formats.weights import LazyWeights
from gradgate.gpu.tensor import ceil_div
from gradgate.oracle.spec.arrays import Array, Weights
from gradgate.oracle.spec.batch import Batch, loss_weights
from gradgate.oracle.spec.config import AdamW, Precision
from gradgate.oracle.spec.engine import OptimizerState, StepReport
from gradgate.oracle.spec.nf4 import StoredWeights
from gradgate.training.learner import Upcoming

P = ParamSpec("P")
Share = TypeVar("Share")
Answer = TypeVar("Answer")


class _Deal(NamedTuple):
    """A step's batches, each rank's share, and what all must know of the whole."""

    batches: Sequence[Batch]
    shares: Sequence[Sequence[Batch]]
    weights: tuple[float, float]
    trained: int

    @classmethod
    def of(cls, batches: Sequence[Batch], l2wrap: bool, ranks: int) -> "_Deal":
        shares = [batches[rank::ranks] for rank in range(ranks)]
        return cls(batches, shares, loss_weights(batches, l2wrap), sum(x.trained for x in batches))


class Coordinator:
    """A `Learner` after `open` and `load`. `signal` is one that another rank has received."""

    def __init__(self, ranks: Ranks) -> None:
        self.size = ranks.count
        self.signal: int | None = None
        self._ranks, self._own = ranks, Worker(ranks)
        self._ahead: _Deal | None = None

    def __str__(self) -> str:
        return f"{self.size} on {self._machines}, joined by {self.links}"

    @property
    def links(self) -> str:
        return str(self._own.links)

    def open(self, name: BackendName, precision: Precision, tunes: bool) -> Backend:
        """Each rank starts its back end -> this one's."""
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
        demand: RunRequirements,
        weights: Callable[[], StoredWeights],
        say: Callable[[str], None],
    ) -> "Coordinator":
        """As `Backend.training_engine`. Only this rank reads or draws weights."""
        self._own.say, most = say, ceil_div(demand.micro_batches, self.size)
        self._all(Worker.check, replace(demand, micro_batches=most))
        self._own.weights = stored = weights()
        self._all(Worker.build, demand.config)
        self._own.weights = {}
        self._spread({Kind.WEIGHT: stored}, updates=0)
        return self

    def restore(self, weights: Weights, state: OptimizerState) -> None:
        self._spread({Kind.WEIGHT: weights, Kind.M: state.m, Kind.V: state.v}, state.updates)

    def step(
        self, batches: Sequence[Batch], adamw: AdamW, l2wrap: bool, upcoming: Upcoming
    ) -> StepReport:
        def deal_ahead() -> Sequence[Sequence[Batch]]:
            self._ahead = _Deal.of(upcoming(), l2wrap, self.size)
            return self._ahead.shares

        deal = self._ahead
        shares: Sequence[Sequence[Batch] | None] = [None] * self.size
        if not (deal and deal.batches is batches):
            deal = _Deal.of(batches, l2wrap, self.size)
            shares = deal.shares
        self._own.deal_ahead = deal_ahead
        return self._each(Worker.step, shares, deal.weights, deal.trained, adamw, l2wrap)[0]

    def losses(self, batches: Iterable[Batch]) -> Iterator[tuple[float, int]]:
        remaining = iter(batches)
        while some := list(islice(remaining, self.size)):
            losses = self._each(Worker.loss, [*some, *[None] * (self.size - len(some))])
            yield from zip(losses, (batch.trained for batch in some), strict=False)

    def trained_tensors(self) -> tuple[Weights, ...]:
        names = self._own.replica.shards.table
        readers = ({n: partial(self._collect, kind, n) for n in names} for kind in Kind)
        return tuple(cast(Weights, LazyWeights(each)) for each in readers)

    def dismiss(self) -> None:
        self._all(Worker.leave)

    def _spread(self, kinds: Mapping[Kind, StoredWeights], updates: int) -> None:
        shards = self._own.replica.shards
        for kind, tensors in kinds.items():
            for name in shards.table:
                tensor = np.asarray(tensors[name])
                cuts = [shards.cut(name, tensor, rank) for rank in range(self.size)]
                self._each(Worker.write, [cuts, *[None] * (self.size - 1)], kind, name)
        self._all(Worker.begin, updates)

    def _collect(self, kind: Kind, name: str) -> Array:
        return self._own.replica.shards.joined(name, self._all(Worker.read, kind, name)[0])

    def _all(
        self, method: Callable[Concatenate[Worker, P], Answer], *same: P.args, **_: P.kwargs
    ) -> list[Answer]:
        """Every rank's member calls the method with the same arguments -> their answers."""
        return self._ask([Call(method, same)] * self.size)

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
        """The other end of this is `serve`."""
        self._ranks.meet()
        self._ranks.scatter([None, *calls[1:]])
        own = calls[0].method(self._own, *calls[0].arguments)
        others = self._ranks.gather(None)[1:]
        self.signal = next((signal for _, signal in others if signal), None)
        return [own, *(answer for answer, _ in others)]
