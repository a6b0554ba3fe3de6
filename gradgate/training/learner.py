"""What the trainer needs of a model, be it in this process or spread over ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Protocol, cast

from gradgate.formats.weights import LazyWeights
from gradgate.inference import losses_of
from gradgate.oracle.engine import OracleEngine
from gradgate.oracle.spec.arrays import Weights
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.config import AdamW
from gradgate.oracle.spec.engine import Engine, OptimizerState, StepReport

if TYPE_CHECKING:
    from gradgate.gpu.engine import KernelEngine
    from gradgate.gpu.tensor import Tensor

Upcoming = Callable[[], Sequence[Batch]]


class Learner(Protocol):
    def restore(self, weights: Weights, state: OptimizerState) -> None: ...

    def step(
        self, batches: Sequence[Batch], adamw: AdamW, l2wrap: bool, upcoming: Upcoming
    ) -> StepReport:
        """As an engine's. Where the host would only wait, it may ask for the `upcoming` step's."""

    def losses(self, batches: Iterable[Batch]) -> Iterator[tuple[float, int]]:
        """Each batch's mean loss, and its number of trained targets."""

    def trained_tensors(self) -> tuple[Weights, ...]:
        """The weights and the two moments. From a device, each is fetched when it is asked for."""


@dataclass(frozen=True)
class Solo:
    """An engine in this process."""

    engine: Engine

    def restore(self, weights: Weights, state: OptimizerState) -> None:
        self.engine.restore(weights, state)

    def step(
        self, batches: Sequence[Batch], adamw: AdamW, l2wrap: bool, upcoming: Upcoming
    ) -> StepReport:
        return self.engine.step(batches, adamw, l2wrap=l2wrap)

    def losses(self, batches: Iterable[Batch]) -> Iterator[tuple[float, int]]:
        return losses_of(self.engine, batches)

    def trained_tensors(self) -> tuple[Weights, ...]:
        if isinstance(self.engine, OracleEngine):
            state = self.engine.optimizer_state()
            return self.engine.weights(), state.m, state.v
        store = cast("KernelEngine", self.engine).store

        def lazily(flat: "Tensor") -> Weights:
            fetch = store.runtime.download
            readers = {name: partial(fetch, store.view(flat, name)) for name in store.table}
            return cast(Weights, LazyWeights(readers))

        return tuple(map(lazily, (store.master, store.optimised.m, store.optimised.v)))
