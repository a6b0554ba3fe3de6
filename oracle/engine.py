"""The `cpu` back end: the oracle behind the engine protocol."""

import math
from collections.abc import Sequence

import numpy as np

from gradgate.oracle.adamw import adamw_update, clip_factor, global_norm
from gradgate.oracle.models import dense_weights, loss_and_grads, model_logits, summed_loss
from gradgate.oracle.spec.arrays import Array, Grads, Weights
from gradgate.oracle.spec.batch import Batch, loss_weights
from gradgate.oracle.spec.config import AdamW, ModelConfig, Precision, RwkvConfig
from gradgate.oracle.spec.engine import Decoder, OptimizerState, StepReport
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.nf4 import StoredWeights
from gradgate.oracle.spec.parameters import trainable_table
from gradgate.oracle.transformer.decoder import OracleDecoder


def dtype_of(precision: Precision) -> type[np.floating]:
    return np.float64 if precision == "strict" else np.float32


class OracleEngine:
    """Computes in float64 for `strict` and in float32 for `fast`. It holds NF4 weights decoded."""

    def __init__(self, config: ModelConfig, weights: StoredWeights, precision: Precision) -> None:
        self._config = config
        self._trainable = trainable_table(config)
        self._dtype = dtype_of(precision)
        self._weights = dense_weights(config, weights, self._dtype)
        self._m, self._v = self._zeros(), self._zeros()
        self._updates = 0

    def logits(self, batch: Batch) -> Array:
        return model_logits(batch, self._weights, self._config)

    def loss(self, batch: Batch) -> float:
        return summed_loss(batch, self._weights, self._config) / max(batch.trained, 1)

    def loss_and_grads(self, batch: Batch, l2wrap: bool = False) -> tuple[float, Grads]:
        return self._accumulate([batch], l2wrap)

    def step(self, batches: Sequence[Batch], adamw: AdamW, l2wrap: bool = False) -> StepReport:
        with np.errstate(all="ignore"):  # the report says so if anything overflowed
            loss, grads = self._accumulate(batches, l2wrap)
            norm = global_norm(grads.values())
        if not (grads and math.isfinite(loss + norm) and any(batch.trained for batch in batches)):
            return StepReport(loss, norm, applied=False)

        self._updates += 1
        clip = clip_factor(norm, adamw.max_grad_norm)
        w, m, v = self._weights, self._m, self._v
        for name, p in self._trainable.items():
            grad = grads[name] * clip
            w[name], m[name], v[name] = adamw_update(
                w[name], grad, m[name], v[name], self._updates, adamw, p.lr_scale, p.decays
            )
        return StepReport(loss, norm, applied=True)

    def weights(self) -> dict[str, Array]:
        return self._copy(self._weights)

    def frozen_weights(self) -> dict[str, Array]:
        return {name: w.copy() for name, w in self._weights.items() if name not in self._trainable}

    def decoder(self, capacity: int) -> Decoder:
        if isinstance(self._config, RwkvConfig):
            raise GradgateError("RWKV models have no key/value cache; use logits() instead.")
        return OracleDecoder(self._weights, self._config, capacity)

    def optimizer_state(self) -> OptimizerState:
        return OptimizerState(self._updates, self._copy(self._m), self._copy(self._v))

    def restore(self, weights: Weights, state: OptimizerState) -> None:
        trained, self._m, self._v = (self._copy(x) for x in (weights, state.m, state.v))
        self._weights.update(trained)
        self._updates = state.updates

    def _accumulate(self, batches: Sequence[Batch], l2wrap: bool) -> tuple[float, Grads]:
        shares = loss_weights(batches, l2wrap)
        total, grads = 0.0, self._zeros()
        for batch in batches:
            loss, own = loss_and_grads(batch, self._weights, self._config, shares)
            total += loss
            for name in grads:
                grads[name] += own[name]
        return total, grads

    def _zeros(self) -> dict[str, Array]:
        return {name: np.zeros(p.shape, self._dtype) for name, p in self._trainable.items()}

    def _copy(self, tensors: Weights) -> dict[str, Array]:
        """The trainable ones."""
        return {name: np.array(tensors[name], self._dtype) for name in self._trainable}
