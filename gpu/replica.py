"""One rank's copy of a model on the kernels. It updates only its own shard."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradgate.gpu.graph.placement import place_apart
from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.adamw import (
    SEGMENT,
    Optimised,
    adamw_decide,
    adamw_measure,
    adamw_update,
    settings_of,
)
from gradgate.gpu.ops.reduce_partials import reduce_partials
from gradgate.gpu.passes import Passes, runs_of
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import FLOAT32, Tensor, real_dtype
from gradgate.gpu.weights.shards import Bucket, Shards
from gradgate.gpu.weights.trainable import Store, segment_groups
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.config import AdamW, ModelConfig, Precision
from gradgate.oracle.spec.engine import StepReport
from gradgate.oracle.spec.nf4 import StoredWeights


class _Graph(NamedTuple):
    program: Program  # which keeps its temporaries alive
    replay: Callable[[], None]


class ShardedStore(Store):
    """All weights as the passes read them, all gradients, and a shard of the rest."""

    def __init__(self, runtime: Runtime, shards: Shards, precision: Precision) -> None:
        super().__init__(runtime, shards.table, shards.layout)
        self._shards = shards
        self.real = self.vectors = self.layout.zeros(runtime, real_dtype(precision))
        if precision == "fast":
            self.vectors = runtime.zeros((max(shards.vector_segments, 1), SEGMENT), FLOAT32)
        self._master = self._shard()

    @cached_property
    def optimised(self) -> Optimised:
        return Optimised(self._master, self._shard(), self._shard(), None)

    @cached_property
    def groups(self) -> Tensor:
        groups = segment_groups(self.layout, self.table)
        parts = [groups[bucket.part] for bucket in self._shards.buckets]
        return self.runtime.tensor(np.concatenate(parts), FLOAT32)

    def updated_in(self, bucket: Bucket) -> Optimised:
        master, m, v = (flat[bucket.held] for flat in self.optimised[:3])
        return Optimised(
            master, m, v, None if self.real is self.vectors else self.real[bucket.part]
        )

    def _shard(self) -> Tensor:
        return self.runtime.zeros((self._shards.held_segments, SEGMENT), FLOAT32)


class KernelReplica(Passes[ShardedStore]):
    """`gradgate.distributed.replica` describes its methods. Only `frozen` weights are loaded here.

    No graph holds a collective: NCCL would then need every rank to replay the same one, and ranks
    differ in their rows' lengths. Instead the backward pass is one graph for each bucket. An event
    in a single graph does not do: whatever waits for it queues behind most of that graph.
    """

    def __init__(
        self,
        runtime: Runtime,
        config: ModelConfig,
        frozen: StoredWeights,
        precision: Precision,
        rank: int,
        ranks: int,
        recompute: int = 0,
        scratch_bytes: int = 0,
        fine: bool = False,
    ) -> None:
        self.shards = Shards(config, rank, ranks, runs_of(config), fine)
        super().__init__(
            runtime, config, frozen, precision, recompute=recompute, scratch_bytes=scratch_bytes
        )
        self.tallies = runtime.zeros((ranks, 2), FLOAT32)
        self._outcome = runtime.zeros((4,), FLOAT32)  # the tallies' sums, the norm, applied
        self._is_idle = False

    @property
    def grad(self) -> Tensor:
        return self.store.grad

    @property
    def held(self) -> Sequence[Tensor]:
        return self.store.optimised[:3]

    @cached_property
    def copies(self) -> Sequence[tuple[Tensor, Tensor]]:
        return list(map(self._copies_of, self.shards.buckets))

    def read(self, flat: Tensor) -> Array:
        return self.runtime.download(flat)

    def write(self, flat: Tensor, values: Array) -> None:
        self.runtime.upload(flat, values)

    def begin(self, updates: int) -> None:
        self.reserve()
        self.runtime.upload(self._updates, [updates])
        for own in map(self.store.updated_in, self.shards.buckets):
            if own.rounded:
                self.write(own.rounded, self.read(own.weight))

    def reserve(self) -> None:
        super().reserve()
        _ = self._measure, self._update

    def backward(
        self, batches: Sequence[Batch], weights: tuple[float, float], l2wrap: bool
    ) -> None:
        self.runtime.upload(self._loss_weights, weights)
        self._is_idle = not batches
        if self._is_idle:
            self.runtime.clear(self.grad)
            self.runtime.clear(self._report)
        self._accumulate(batches, l2wrap)

    def once_complete(self, number: int) -> AbstractContextManager[None]:
        if not self._is_idle and (stage := len(self.shards.buckets) - 1 - number):
            self._programs.go_on(stage)
        return self.runtime.beside()

    def measure(self, adamw: AdamW, trained: int) -> None:
        self.runtime.rejoin()
        self.runtime.upload(self._settings, settings_of(adamw, trained))
        self._measure.replay()

    def update(self) -> None:
        self._update.replay()

    def report(self) -> StepReport:
        _, loss, grad_norm, applied = self.runtime.download(self._outcome).tolist()
        return StepReport(loss, grad_norm, bool(applied))

    def _new_store(self, weights: StoredWeights) -> ShardedStore:
        return ShardedStore(self.runtime, self.shards, self.precision)

    def _record_update(self, p: Program) -> None:
        p.awaited = [self.grad[bucket.whole] for bucket in reversed(self.shards.buckets)]

    def _copies_of(self, bucket: Bucket) -> tuple[Tensor, Tensor]:
        own = self.store.updated_in(bucket)
        if own.rounded and not bucket.has_vectors:
            return self.store.real[bucket.whole], own.rounded
        return self.store.vectors[bucket.whole], own.weight

    @cached_property
    def _measure(self) -> _Graph:
        p, buckets = Program(self.runtime, self.precision), self.shards.buckets
        squares, tally = p.empty(len(buckets), 1, dtype=FLOAT32), self.tallies[self.shards.rank]
        for number, bucket in enumerate(buckets):
            adamw_measure(p, self.grad[bucket.part], out=squares[number])
        reduce_partials(p, squares, tally[:1], accumulate=False)
        reduce_partials(p, self._report[:1].reshape(1, 1), tally[1:], accumulate=False)
        return _graph_of(p)

    @cached_property
    def _update(self) -> _Graph:
        p, store, outcome = Program(self.runtime, self.precision), self.store, self._outcome
        shared = self._settings, self._updates, outcome[2:]
        reduce_partials(p, self.tallies, outcome[:2], accumulate=False)
        factors = adamw_decide(p, outcome[:1], outcome[1:2], *shared)
        for bucket in self.shards.buckets:
            grad, groups = self.grad[bucket.part], store.groups[bucket.held]
            adamw_update(p, store.updated_in(bucket), grad, groups, *shared, factors)
        return _graph_of(p)


def _graph_of(p: Program) -> _Graph:
    place_apart(p)
    p.runtime.load(p.variants)
    return _Graph(p, p.runtime.capture(p.launches))
