"""What every rank does when the first asks for it. No other rank opens a file of the run."""

import gc
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from threadpoolctl import ThreadpoolController

from gradgate.backends import Backend, BackendName, RunRequirements, open_backend
from gradgate.data.tokens.workers import cores
from gradgate.distributed.groups import connect
from gradgate.distributed.ranks import Ranks
from gradgate.formats.weights import LazyWeights
from gradgate.oracle.spec.arrays import Array, Weights
from gradgate.oracle.spec.batch import Batch, Totals
from gradgate.oracle.spec.config import Precision
from gradgate.oracle.spec.engine import WEIGHT, Engine, StepReport
from gradgate.oracle.spec.group import ALONE
from gradgate.oracle.spec.nf4 import Nf4, StoredWeights
from gradgate.oracle.spec.optimizers import Optimizer, OptimizerState
from gradgate.oracle.spec.parameters import parameter_table, trainable_table
from gradgate.signals import StopRequest

if TYPE_CHECKING:
    from gradgate.gpu.engine import KernelEngine
    from gradgate.parity.audit.step import Findings


class Call(NamedTuple):
    method: Callable[..., Any]  # of Worker
    arguments: tuple[Any, ...]


class Worker:
    """One rank's engine. The first rank's also has a way to `say` things, and one to `prefetch`."""

    backend: Backend
    engine: Engine

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.group = ranks, ALONE
        self.say: Callable[[str], None] = lambda line: None
        self.prefetch: Callable[[], Sequence[Sequence[Batch]] | None] = lambda: None
        self._prefetched: Sequence[Batch] = ()

    def open(self, name: BackendName, precision: Precision, tunes: bool) -> tuple[str, int]:
        """Start the back end that the first rank gets -> the machine, and the ranks on this GPU."""
        start = partial(open_backend, precision=precision, tunes=tunes, gpu=self.ranks.place)
        first = None if self.ranks.rank else start(name)
        name = self.ranks.broadcast(first and first.name)
        self.backend = first or start(name)
        self.group = connect(self.ranks, runtime := self.backend.runtime)
        return self.ranks.machine, runtime.sharers if runtime else 1

    def check(self, needs: RunRequirements) -> None:
        """Plan the memory and pass the gate, in turns, so that early ranks fill the caches.

        The order is the first rank, each other machine's first, and then all others.
        """
        ranks, backend, self._config = self.ranks, self.backend, needs.config
        self._optimizer = needs.optimizer
        for own_turn in (not ranks.rank, ranks.rank and not ranks.place, ranks.place):
            if own_turn:
                self._budget = backend.checked_budget(needs, self.say, self.group)
            ranks.meet()
        if backend.runtime and backend.name == "cuda" and self.group.communicates:
            from gradgate.distributed.link_check import check_links

            check_links(
                ranks, self.group, backend.runtime, needs.config, backend.precision, needs.optimizer
            )
            ranks.meet()
            self.say(f"A small model's steps over {self.group} match those of one process.")

    def build(self, weights: StoredWeights) -> None:
        shared = self._from_first(weights, parameter_table(self._config))
        self.engine = self.backend.engine(
            self._config, shared, self.group, self._budget, self._optimizer
        )
        if self.backend.name == "cpu" and self.ranks.count > 1:
            self._share_the_cores()

    def restore(self, tensors: Mapping[str, Weights], updates: int) -> None:
        """Load the weights and the moments, which only the first rank has, in `tensors`."""
        holders = {WEIGHT: trainable_table(self._config), **self._optimizer.holders(self._config)}
        shared = {
            kind: cast(Weights, self._from_first(tensors.get(kind, {}), names))
            for kind, names in holders.items()
        }
        self.engine.restore(shared.pop(WEIGHT), OptimizerState(updates, shared))

    def read(self, kind: str, name: str) -> Array | None:
        tensor = self.engine.read(kind, name)
        return None if self.ranks.rank else tensor

    def step(
        self, batches: Sequence[Batch] | None, optimizer: Optimizer, l2wrap: bool, totals: Totals
    ) -> StepReport:
        """Take a step. `batches` of None means those prefetched during the step before."""

        def receive() -> None:
            self._prefetched = self.ranks.scatter(self.prefetch())

        own = self._prefetched if batches is None else batches
        return self.engine.step(own, optimizer, l2wrap, totals, meanwhile=receive)

    def audit_next_step(self, step: int, turn: int | None) -> None:
        from gradgate.parity.audit.step import Audit

        name = f"step {step}" + f", rank {self.ranks.rank}" * (self.ranks.count > 1)
        self._audit = Audit(self._config, name, turn, seed=step)
        cast("KernelEngine", self.engine).auditor = self._audit

    def audit_is_done(self) -> bool:
        return self._audit.is_done

    def audit_findings(self) -> "Findings | Exception":
        """Wait for the last audit -> its findings, or what kept it from any."""
        try:
            return self._audit.findings()
        except Exception as error:
            return error
        finally:
            del self._audit

    def loss(self, batch: Batch | None) -> float | None:
        with np.errstate(all="ignore"):  # the result says so if anything overflowed
            return self.engine.loss(batch) if batch else None

    def logprobs(self, batch: Batch | None) -> Array | None:
        with np.errstate(all="ignore"):
            return self.engine.logprobs(batch) if batch else None

    def leave(self) -> None:
        """Free the model, even if a traceback still refers to this worker."""
        self.group.close()
        if vars(self).pop("engine", None) and self.backend.runtime:
            gc.collect()  # the device's memory may be held in a cycle

    def _from_first(self, tensors: StoredWeights, names: Iterable[str]) -> StoredWeights:
        """Tensors that rank 0 broadcasts on access, so all ranks must read them in one order."""

        def fetch(name: str) -> Array | Nf4:
            return self.ranks.broadcast(None if self.ranks.rank else tensors[name])

        return LazyWeights({name: partial(fetch, name) for name in names})

    def _share_the_cores(self) -> None:
        """Divide BLAS's threads among the ranks that may use the same cores."""
        own = self.ranks.machine, hasattr(os, "sched_getaffinity") and os.sched_getaffinity(0)
        share = max(cores() // self.ranks.exchange(own).count(own), 1)
        for library in ThreadpoolController().select(user_api="blas").lib_controllers:
            library.set_num_threads(min(library.num_threads, share))


def serve(ranks: Ranks) -> None:
    """Run any rank but the first. Its answers also say if a signal has asked it to stop."""
    worker, stop, call = Worker(ranks), None, None
    with ExitStack() as stack:
        while not call or call.method is not Worker.leave:
            ranks.meet()
            call = ranks.scatter()
            if call.method is Worker.step and not stop:
                stop = stack.enter_context(StopRequest(quiet=True))
            ranks.gather((call.method(worker, *call.arguments), stop and stop.signal))
