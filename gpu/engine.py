"""The `cuda` and `emulated` back ends: the kernels behind the engine protocol."""

from collections.abc import Sequence

import numpy as np

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.adamw import adamw_decide, adamw_measure, adamw_update, settings_of
from gradgate.gpu.passes import Passes, runs_of
from gradgate.gpu.tensor import real_dtype
from gradgate.gpu.transformer.decoder import KernelDecoder
from gradgate.gpu.weights.trainable import ParameterStore
from gradgate.oracle.spec.arrays import Array, Grads, Weights
from gradgate.oracle.spec.batch import Batch, loss_weights
from gradgate.oracle.spec.config import AdamW, RwkvConfig
from gradgate.oracle.spec.engine import Decoder, OptimizerState, StepReport
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.nf4 import StoredWeights


class KernelEngine(Passes[ParameterStore]):
    """A model on one device, whose update ends the graph of a step's last micro-batch."""

    def logits(self, batch: Batch) -> Array:
        padded = self.runtime.download(self._run(batch, "logits").outputs["logits"])
        return padded.reshape(*batch.shape, -1)[..., : self.config.vocab_size].astype(np.float32)

    def backward(self, batch: Batch, l2wrap: bool = False) -> float:
        """The loss. The gradients stay on the device."""
        return self._loss(batch, "gradients" if self.store.table else "loss", l2wrap)

    def loss_and_grads(self, batch: Batch, l2wrap: bool = False) -> tuple[float, Grads]:
        return self.backward(batch, l2wrap), self.store.read(self.store.grad)

    def step(self, batches: Sequence[Batch], adamw: AdamW, l2wrap: bool = False) -> StepReport:
        if not batches:
            return StepReport(0.0, 0.0, applied=False)
        self.runtime.upload(self._loss_weights, loss_weights(batches, l2wrap))
        trained = sum(batch.trained for batch in batches) if self.store.table else 0
        self.runtime.upload(self._settings, settings_of(adamw, trained))
        self._accumulate(batches, l2wrap)
        loss, grad_norm, applied = self.runtime.download(self._report).tolist()
        return StepReport(loss, grad_norm, bool(applied))

    def weights(self) -> dict[str, Array]:
        return self.store.read(self.store.master)

    def frozen_weights(self) -> dict[str, Array]:
        return self._frozen.read()

    def decoder(self, capacity: int) -> Decoder:
        if isinstance(self.config, RwkvConfig):
            raise GradgateError("Only transformers have a key/value cache.")
        real = real_dtype(self.precision)
        return KernelDecoder(self.runtime, self.config, real, capacity, self._scope, self.inspector)

    def optimizer_state(self) -> OptimizerState:
        updates, state = int(self.runtime.download(self._updates)[0]), self.store.optimised
        return OptimizerState(updates, self.store.read(state.m), self.store.read(state.v))

    def restore(self, weights: Weights, state: OptimizerState) -> None:
        self.store.write_weights(weights)
        self.store.write(self.store.optimised.m, state.m)
        self.store.write(self.store.optimised.v, state.v)
        self.runtime.upload(self._updates, [state.updates])

    def _new_store(self, weights: StoredWeights) -> ParameterStore:
        store = ParameterStore(self.runtime, self.config, self.precision, runs_of(self.config))
        store.write_weights(weights)
        return store

    def _record_update(self, p: Program) -> None:
        store, loss, verdict = self.store, self._report[:1], self._report[1:]
        shared = self._settings, self._updates, verdict
        factors = adamw_decide(p, adamw_measure(p, store.grad), loss, *shared)
        adamw_update(p, store.optimised, store.grad, store.groups, *shared, factors)
