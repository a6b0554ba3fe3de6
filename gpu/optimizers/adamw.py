"""Clipping and AdamW, with their settings on the device, where a graph sees them change."""

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.adamw import AdamWState, adamw_decide, adamw_update, settings_of
from gradgate.gpu.tensor import FLOAT64, INT32, Tensor
from gradgate.gpu.weights.trainable import TrainableStore
from gradgate.oracle.spec.optimizers import AdamW


class DeviceAdamW:
    def __init__(self, store: TrainableStore) -> None:
        self._store, self._runtime = store, store.runtime
        self._settings = store.runtime.tensor(settings_of(AdamW(lr=0), 0), FLOAT64)
        self.updates = store.runtime.zeros((1,), INT32)

    @property
    def exchanged(self) -> list[tuple[Tensor, Tensor]]:
        """What the ranks must gather before the rest of the update, as (whole, part)."""
        return []

    def prepare(self, settings: AdamW, trained: int) -> None:
        """Upload the next update's settings, and its number of trained targets."""
        self._runtime.upload(self._settings, settings_of(settings, trained))

    def record(self, p: Program, squares: Tensor, loss: Tensor, verdict: Tensor) -> None:
        """Record the update. `verdict` gets the gradient's norm, and 1 if the update is applied."""
        self._record_adamw(p, squares, loss, verdict)

    def record_rest(self, p: Program, verdict: Tensor) -> None:
        """Record what has to wait for the ranks to gather what is `exchanged`."""

    def _record_adamw(self, p: Program, squares: Tensor, loss: Tensor, verdict: Tensor) -> Tensor:
        """Decide on the step, and update the slices that have a v -> `adamw_decide`'s factors."""
        shared = self._settings, self.updates, verdict
        factors = adamw_decide(p, squares, loss, *shared)
        for own in (own for own in self._store.slices if "v" in own.moments):
            m, v = own.moments.values()
            state = AdamWState(own.master, m, v, own.rounded)
            adamw_update(p, state, own.grad, own.groups, *shared, factors)
        return factors
