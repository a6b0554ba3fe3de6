"""The `cpu` back end: the oracle as an engine."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial

import numpy as np

from gradgate.oracle.decoder import OracleDecoder, decoding_modules
from gradgate.oracle.model import (
    dense_weights,
    loss_and_grads,
    model_logits,
    model_logprobs,
    target_logits,
)
from gradgate.oracle.optimizers import update_parameter
from gradgate.oracle.optimizers.clipping import clip_factor, global_norm
from gradgate.oracle.spec.arrays import Array, Grads, Weights
from gradgate.oracle.spec.batch import Batch, Totals
from gradgate.oracle.spec.config import ModelConfig, Precision
from gradgate.oracle.spec.decoder import Decoder
from gradgate.oracle.spec.engine import WEIGHT, Engine, StepReport
from gradgate.oracle.spec.group import ALONE, Group
from gradgate.oracle.spec.nf4 import StoredWeights
from gradgate.oracle.spec.optimizers import AdamW, Optimizer, OptimizerState
from gradgate.oracle.spec.parameters import trainable_table


class OracleEngine(Engine):
    """Computes in float64 for `strict` and in float32 for `fast`, and holds NF4 weights decoded.

    Every rank of the `group` holds all moments, and makes the same update.
    """

    def __init__(
        self,
        config: ModelConfig,
        weights: StoredWeights,
        precision: Precision,
        *,
        optimizer: type[Optimizer] = AdamW,
        group: Group = ALONE,
    ) -> None:
        self.config, self.optimizer, self._group = config, optimizer, group
        self._trainable, self._matrices = trainable_table(config), optimizer.matrices(config)
        self._dtype = np.float64 if precision == "strict" else np.float32
        self._weights = dense_weights(config, weights, self._dtype)
        self._moments = {x: self._zeros(names) for x, names in optimizer.holders(config).items()}
        self._updates = 0
        self._modules = cache(partial(decoding_modules, config, self._weights))

    def logits(self, batch: Batch) -> Array:
        return model_logits(batch, self._weights, self.config)

    def target_logits(self, batch: Batch) -> Array:
        return target_logits(batch, self._weights, self.config)

    def logprobs(self, batch: Batch) -> Array:
        return model_logprobs(batch, self._weights, self.config)

    def loss(self, batch: Batch) -> float:
        losses = -self.logprobs(batch) * (1 if batch.weights is None else batch.weights)
        return float(losses.sum()) / max(batch.trained, 1)

    def loss_and_grads(self, batch: Batch, l2wrap: bool = False) -> tuple[float, Grads]:
        if not self._trainable:
            return self.loss(batch), {}
        return self._accumulate([batch], Totals.of([batch]).loss_scales(l2wrap))

    def step(
        self,
        batches: Sequence[Batch],
        optimizer: Optimizer,
        l2wrap: bool = False,
        totals: Totals | None = None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> StepReport:
        self._expect_own(optimizer)
        totals = totals or Totals.of(batches)
        with np.errstate(all="ignore"):  # the report says so if anything overflowed
            loss, grads = self._accumulate(batches, totals.loss_scales(l2wrap))
            loss = float(self._group.sum(np.array([loss]))[0])
            grads = {name: self._group.sum(grad) for name, grad in grads.items()}
            norm = global_norm(grads.values())
        meanwhile()
        if not (grads and totals.trained and math.isfinite(loss + norm)):
            return StepReport(loss, norm, applied=False)

        self._updates += 1
        self._modules.cache_clear()
        clip = clip_factor(norm, optimizer.max_grad_norm)
        for name, p in self._trainable.items():
            moments = {kind: x[name] for kind, x in self._moments.items() if name in x}
            tensors = self._weights[name], grads[name] * clip, moments
            self._weights[name], moments = update_parameter(
                p, self._matrices.get(name, ()), *tensors, self._updates, optimizer
            )
            for kind, moment in moments.items():
                self._moments[kind][name] = moment
        return StepReport(loss, norm, applied=True)

    def read(self, kind: str, name: str) -> Array:
        return (self._weights if kind == WEIGHT else self._moments[kind])[name].copy()

    @property
    def updates(self) -> int:
        return self._updates

    def restore(self, weights: Weights, state: OptimizerState) -> None:
        self._modules.cache_clear()
        for name in self._trainable:
            self._weights[name] = np.array(weights[name], self._dtype)
        for kind, tensors in self._moments.items():
            for name in tensors:
                tensors[name] = np.array(state.moments[kind][name], self._dtype)
        self._updates = state.updates

    def frozen_weights(self) -> dict[str, Array]:
        return {name: w.copy() for name, w in self._weights.items() if name not in self._trainable}

    def decoder(self, slots: int) -> Decoder:
        return OracleDecoder(self._modules, slots)

    def _accumulate(
        self, batches: Sequence[Batch], loss_scales: tuple[float, float]
    ) -> tuple[float, Grads]:
        total, grads = 0.0, self._zeros(self._trainable)
        for batch in batches:
            loss, own = loss_and_grads(batch, self._weights, self.config, loss_scales)
            total += loss
            for name in grads:
                grads[name] += own[name]
        return total, grads

    def _zeros(self, names: Iterable[str]) -> dict[str, Array]:
        return {name: np.zeros(self._trainable[name].shape, self._dtype) for name in names}
