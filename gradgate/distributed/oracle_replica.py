"""One rank's copy of a model on the `cpu` back end."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from gradgate.formats.weights import LazyWeights
from gradgate.gpu.ops.adamw import SEGMENT
from gradgate.gpu.runtimes.dry import no_weights
from gradgate.gpu.weights.shards import Shards
from gradgate.gpu.weights.trainable import segment_groups
from gradgate.oracle.adamw import adamw_update, clip_factor, global_norm
from gradgate.oracle.engine import dtype_of
from gradgate.oracle.models import dense_weights, loss_and_grads, summed_loss
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.config import AdamW, ModelConfig, Precision
from gradgate.oracle.spec.engine import StepReport
from gradgate.oracle.spec.nf4 import StoredWeights


class OracleReplica:
    """It follows the `Replica` protocol. Only `frozen` weights are loaded here."""

    def __init__(
        self,
        config: ModelConfig,
        frozen: StoredWeights,
        precision: Precision,
        rank: int,
        ranks: int,
    ) -> None:
        self.shards = shards = Shards(config, rank, ranks)
        dtype = dtype_of(precision)
        flat, self.grad = np.zeros((2, shards.layout.segments, SEGMENT), dtype)
        self.held = list(np.zeros((3, shards.held_segments, SEGMENT), dtype))
        self.copies = [(flat[b.whole], self.held[0][b.held]) for b in shards.buckets]
        self.tallies = np.zeros((ranks, 2))
        stored = LazyWeights.joined(no_weights(config), frozen)
        self._weights = dense_weights(config, stored, dtype) | self._views(flat)
        self._groups = segment_groups(shards.layout, shards.table).astype(dtype)
        self._config, self._updates = config, 0

    def read(self, flat: Array) -> Array:
        return flat.copy()

    def write(self, flat: Array, values: Array) -> None:
        flat[...] = values

    def begin(self, updates: int) -> None:
        self._updates = updates

    @np.errstate(all="ignore")
    def loss(self, batch: Batch) -> float:
        return summed_loss(batch, self._weights, self._config) / max(batch.trained, 1)

    @np.errstate(all="ignore")  # the report says so if anything overflowed
    def backward(
        self, batches: Sequence[Batch], weights: tuple[float, float], l2wrap: bool
    ) -> None:
        self.grad[...], self._loss = 0, 0.0
        for batch in batches:
            loss, grads = loss_and_grads(batch, self._weights, self._config, weights)
            self._loss += loss
            for name, total in self._views(self.grad).items():
                total += grads[name]

    def once_complete(self, number: int) -> AbstractContextManager[None]:
        return nullcontext()

    @np.errstate(all="ignore")
    def measure(self, adamw: AdamW, trained: int) -> None:
        norm = global_norm(self.grad[bucket.part] for bucket in self.shards.buckets)
        self.tallies[self.shards.rank] = norm * norm, self._loss
        self._adamw, self._trained = adamw, trained

    def update(self) -> None:
        if not (report := self.report()).applied:
            return
        self._updates += 1
        clip = clip_factor(report.grad_norm, self._adamw.max_grad_norm)
        for bucket in self.shards.buckets:
            w, m, v = (flat[bucket.held] for flat in self.held)
            grad, groups = self.grad[bucket.part] * clip, np.hsplit(self._groups[bucket.part], 2)
            w[...], m[...], v[...] = adamw_update(
                w, grad, m, v, self._updates, self._adamw, *groups
            )

    @np.errstate(all="ignore")
    def report(self) -> StepReport:
        squares, loss = self.tallies.sum(axis=0).tolist()
        applied = math.isfinite(loss + squares) and self._trained > 0
        return StepReport(loss, math.sqrt(squares), applied)

    def _views(self, flat: Array) -> dict[str, Array]:
        span, table = self.shards.layout.elements_of, self.shards.table
        return {name: flat.reshape(-1)[span(name)].reshape(p.shape) for name, p in table.items()}
