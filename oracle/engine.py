"""The `cpu` back end: the oracle behind the engine protocol."""

import math
from collections.abc import Sequence

import numpy as np

from oracle.adamw import adamw_update, clip_factor, global_norm
from oracle.ops.cross_entropy import cross_entropy_forward
from oracle.rwkv.model import forward_and_backward, model_forward
from oracle.spec.arrays import Array, Grads, Weights
from oracle.spec.batch import Batch, loss_weights
from oracle.spec.config import AdamW, Precision, RwkvConfig
from oracle.spec.engine import OptimizerState, StepReport
from oracle.spec.parameters import parameter_table


class OracleEngine:
    """Computes in float64 for `strict` and in float32 for `fast`."""

    def __init__(self, config: RwkvConfig, weights: Weights, precision: Precision) -> None:
        self._config = config
        self._table = parameter_table(config)
        self._dtype = np.float64 if precision == "strict" else np.float32
        self._weights = self._copy(weights)
        self._m = {name: np.zeros(p.shape, self._dtype) for name, p in self._table.items()}
        self._v = {name: np.zeros(p.shape, self._dtype) for name, p in self._table.items()}
        self._updates = 0

    def logits(self, batch: Batch) -> Array:
        return model_forward(batch, self._weights, self._config)[0]

    def loss(self, batch: Batch) -> float:
        losses = cross_entropy_forward(self.logits(batch), batch.targets)
        return float(losses.sum()) / max(batch.trained, 1)

    def loss_and_grads(self, batch: Batch, l2wrap: bool = False) -> tuple[float, Grads]:
        return self._accumulate([batch], l2wrap)

    def step(self, batches: Sequence[Batch], adamw: AdamW, l2wrap: bool = False) -> StepReport:
        with np.errstate(all="ignore"):  # the report says so if anything overflowed
            loss, grads = self._accumulate(batches, l2wrap)
            norm = global_norm(grads.values())
        if not (math.isfinite(loss + norm) and any(batch.trained for batch in batches)):
            return StepReport(loss, norm, applied=False)

        self._updates += 1
        clip = clip_factor(norm, adamw.max_grad_norm)
        w, m, v = self._weights, self._m, self._v
        for name, p in self._table.items():
            grad = grads[name] * clip
            w[name], m[name], v[name] = adamw_update(
                w[name], grad, m[name], v[name], self._updates, adamw, p.lr_scale, p.decays
            )
        return StepReport(loss, norm, applied=True)

    def weights(self) -> dict[str, Array]:
        return self._copy(self._weights)

    def optimizer_state(self) -> OptimizerState:
        return OptimizerState(self._updates, self._copy(self._m), self._copy(self._v))

    def restore(self, weights: Weights, state: OptimizerState) -> None:
        self._weights, self._m, self._v = (self._copy(x) for x in (weights, state.m, state.v))
        self._updates = state.updates

    def _accumulate(self, batches: Sequence[Batch], l2wrap: bool) -> tuple[float, Grads]:
        shares = loss_weights(batches, l2wrap)
        loss, grads = 0.0, {name: np.zeros_like(w) for name, w in self._weights.items()}
        for batch in batches:
            outcome = forward_and_backward(batch, self._weights, self._config, shares)
            loss += outcome.loss
            for name in grads:
                grads[name] += outcome.grads[name]
        return loss, grads

    def _copy(self, tensors: Weights) -> dict[str, Array]:
        return {name: np.array(tensors[name], self._dtype) for name in self._table}
