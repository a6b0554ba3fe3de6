"""What every rank does when the first asks for it. No other rank opens a file of the run."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from threadpoolctl import ThreadpoolController

from gradgate.backends import Backend, BackendName, RunRequirements, open_backend
from gradgate.data.tokens.workers import cores
from gradgate.distributed.links import connect
from gradgate.distributed.oracle_replica import OracleReplica
from gradgate.distributed.ranks import Ranks
from gradgate.distributed.replica import Kind, Links, Replica, begin, held, queue_step
from gradgate.formats.weights import LazyWeights
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.config import AdamW, ModelConfig, Precision
from gradgate.oracle.spec.engine import StepReport
from gradgate.oracle.spec.nf4 import Nf4, StoredWeights
from gradgate.oracle.spec.parameters import parameter_table
from gradgate.signals import StopRequest


class Call(NamedTuple):
    method: Callable[..., Any]  # of Worker
    arguments: tuple[Any, ...]


class Worker:
    """The first rank's also has the `weights`, a way to `say` things, and one to `deal_ahead`."""

    backend: Backend
    replica: Replica

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.links: Links | None = None
        self.weights: StoredWeights = {}
        self.say: Callable[[str], None] = lambda line: None
        self.deal_ahead: Callable[[], Sequence[Sequence[Batch]] | None] = lambda: None
        self._dealt: Sequence[Batch] = ()

    def open(self, name: BackendName, precision: Precision, tunes: bool) -> tuple[str, int]:
        """Start the back end that the first rank gets -> the machine, and the ranks on this GPU."""
        start = partial(open_backend, precision=precision, tunes=tunes, card=self.ranks.place)
        first = None if self.ranks.rank else start(name)
        name = self.ranks.broadcast(first and first.name)
        self.backend = first or start(name)
        self.links = connect(self.ranks, runtime := self.backend.runtime)
        return self.ranks.machine, runtime.sharers if runtime else 1

    def check(self, demand: RunRequirements) -> None:
        """Plan the memory and pass the gate. Those that go first fill the caches of the rest.

        The turns are the first rank's, that of each other machine's first, and that of all others.
        """
        config, leads_machine = demand.config, self.ranks.place == 0
        for own_turn in (not self.ranks.rank, self.ranks.rank and leads_machine, not leads_machine):
            if own_turn:
                self._budget = self.backend.checked_budget(demand, self.say, self.ranks.count)
            self.ranks.meet()
        if self.backend.runtime and self.backend.name == "cuda" and self.links:
            from gradgate.distributed.link_check import rehearse

            rehearse(self.ranks, self.links, self.backend.runtime, config, self.backend.precision)
            self.ranks.meet()
            self.say(f"A small model's steps over {self.links} match those of one process.")

    def build(self, config: ModelConfig) -> None:
        """With the frozen weights, which all ranks ask for in the same order."""
        names = [name for name, p in parameter_table(config).items() if not p.trainable]
        frozen = LazyWeights({name: partial(self._from_first, name) for name in names})
        model = config, frozen, self.backend.precision, self.ranks.rank, self.ranks.count
        if self.backend.runtime and (budget := self._budget):
            from gradgate.gpu.replica import KernelReplica

            plan = budget.recompute, budget.scratch
            self.replica = KernelReplica(self.backend.runtime, *model, *plan)
        else:
            self.replica = OracleReplica(*model)
            self._share_the_cores()

    def write(self, cuts: Sequence[Array] | None, kind: Kind, name: str) -> None:
        """The first rank has every rank's cut of the tensor."""
        self.replica.write(held(self.replica, kind, name), self.ranks.scatter(cuts, in_bulk=True))

    def read(self, kind: Kind, name: str) -> list[Array]:
        """The first rank gets every rank's cut of the tensor."""
        return self.ranks.gather(self.replica.read(held(self.replica, kind, name)), in_bulk=True)

    def begin(self, updates: int) -> None:
        assert self.links
        begin(self.replica, self.links, updates)

    def step(
        self,
        batches: Sequence[Batch] | None,
        weights: tuple[float, float],
        trained: int,
        adamw: AdamW,
        l2wrap: bool,
    ) -> StepReport:
        """None stands for the batches that were dealt while the GPU took the step before."""
        assert self.links
        batches = self._dealt if batches is None else batches
        queue_step(self.replica, self.links, batches, weights, trained, adamw, l2wrap)
        self._dealt = self.ranks.scatter(self.deal_ahead())
        self.links.wait()
        return self.replica.report()

    def loss(self, batch: Batch | None) -> float:
        return self.replica.loss(batch) if batch else 0.0

    def leave(self) -> None:
        if self.links:
            self.links.close()

    def _from_first(self, name: str) -> Array | Nf4:
        return self.ranks.broadcast(None if self.ranks.rank else self.weights[name])

    def _share_the_cores(self) -> None:
        """Among the ranks that may use the same ones, since a launcher may have pinned each."""
        own = self.ranks.machine, hasattr(os, "sched_getaffinity") and os.sched_getaffinity(0)
        share = max(cores() // self.ranks.exchange(own).count(own), 1)
        for library in ThreadpoolController().select(user_api="blas").lib_controllers:
            library.set_num_threads(min(library.num_threads, share))


def serve(ranks: Ranks) -> None:
    """The life of any rank but the first. Its answers also say if a signal has asked it to stop."""
    member, stop, call = Worker(ranks), None, None
    with ExitStack() as stack:
        while not call or call.method is not Worker.leave:
            ranks.meet()
            call = ranks.scatter()
            if call.method is Worker.step and not stop:
                stop = stack.enter_context(StopRequest(quiet=True))
            ranks.gather((call.method(member, *call.arguments), stop and stop.signal))
