"""Clipping and AdamW, with their settings on the device, where a graph sees them change."""

from collections.abc import Iterable

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.adamw import AdamWState, adamw_decide, adamw_update, settings_of
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import FLOAT64, INT32, Tensor
from gradgate.gpu.weights.trainable import Slice
from gradgate.oracle.spec.optimizers import AdamW


class DeviceAdamW:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._settings = runtime.tensor(settings_of(AdamW(lr=0), 0), FLOAT64)
        self.updates = runtime.zeros((1,), INT32)

    def prepare(self, settings: AdamW, trained: int) -> None:
        """Upload the next update's settings, and its number of trained targets."""
        self._runtime.upload(self._settings, settings_of(settings, trained))

    def record(
        self, p: Program, slices: Iterable[Slice], squares: Tensor, loss: Tensor, verdict: Tensor
    ) -> None:
        """Record the update. `verdict` gets the gradient's norm, and 1 if the update is applied."""
        shared = self._settings, self.updates, verdict
        factors = adamw_decide(p, squares, loss, *shared)
        for own in slices:
            m, v = own.moments
            state = AdamWState(own.master, m, v, own.rounded)
            adamw_update(p, state, own.grad, own.groups, *shared, factors)
