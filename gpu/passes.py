"""A model's forward and backward passes on the kernels. `engine.py` adds the update."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from gradgate.gpu.blocks.head import (
    LOGITS_PER_SLICE,
    Head,
    Picks,
    Targets,
    finished_logits,
    pick_trained,
)
from gradgate.gpu.graph.placement import REST_CALLS
from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import Inspector, Programs, Recorded
from gradgate.gpu.jobs import Goal, Job, Place, recomputed_layers
from gradgate.gpu.model import Model, neighbours
from gradgate.gpu.optimizers import OPTIMIZERS
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.segments import Carrier, segments_of
from gradgate.gpu.tensor import FLOAT32, INT32, Tensor
from gradgate.gpu.weights.frozen import FrozenStore
from gradgate.gpu.weights.scope import Scope
from gradgate.gpu.weights.shards import Shards
from gradgate.gpu.weights.trainable import TrainableStore
from gradgate.oracle.spec.arrays import Array, Grads
from gradgate.oracle.spec.batch import IGNORED, Batch, Totals
from gradgate.oracle.spec.config import ModelConfig, Precision, storage_of
from gradgate.oracle.spec.engine import WEIGHT, Engine
from gradgate.oracle.spec.group import ALONE, Group
from gradgate.oracle.spec.nf4 import StoredWeights
from gradgate.oracle.spec.optimizers import AdamW, Optimizer


class Passes(Engine):
    """An engine's passes over weights on the device. Each job is recorded once, then replayed.

    Of the first `recompute` layers, or of all if it is True, only the input is kept. A run that
    knows its `scratch_bytes` has them from the start. The last three arguments are for the gate.
    While `inspector` is set, it gets each program instead, and runs it op by op.
    """

    def __init__(
        self,
        runtime: Runtime,
        config: ModelConfig,
        weights: StoredWeights,
        precision: Precision,
        *,
        optimizer: type[Optimizer] = AdamW,
        group: Group = ALONE,
        recompute: bool | int = False,
        scratch_bytes: int = 0,
        inspector: Inspector | None = None,
        rest_calls: int | None = REST_CALLS,
        logits_per_slice: int = LOGITS_PER_SLICE,
    ) -> None:
        runtime.check_precision(precision)
        self.runtime, self.config, self.inspector = runtime, config, inspector
        self.optimizer, self.group = optimizer, group
        self.precision: Precision = precision
        runs = neighbours(config)
        shards = Shards(config, runs, group, optimizer)
        self.store = TrainableStore(runtime, shards, storage_of(precision))
        self.store.write(WEIGHT, weights)
        self._frozen = FrozenStore(runtime, config, weights, precision, runs, inspector)
        self.recompute = recomputed_layers(config, recompute)
        self._logits_per_slice = logits_per_slice
        self._programs = Programs(runtime, rest_calls, scratch_bytes)
        self._carriers: dict[int, Carrier] = {}
        # Whatever changes between steps lives on the device, where a graph can see it change.
        self._optimizer = OPTIMIZERS[optimizer](self.store)
        self._loss_scales = runtime.zeros((2,), FLOAT32)
        self._report = runtime.zeros((4,), FLOAT32)  # the squared norm, loss, norm, applied
        self._rank_sums = self._report[:2].reshape(1, 2)  # each rank's share of the first two
        if group.size > 1:
            self._rank_sums = runtime.zeros((group.size, 2), FLOAT32)
        self._loss = self._rank_sums[group.rank][1:]

    def logits(self, batch: Batch) -> Array:
        padded = self.runtime.download(self._run(batch, "logits").outputs["logits"])
        return finished_logits(padded.reshape(*batch.shape, -1), self.config)

    def target_logits(self, batch: Batch) -> Array:
        padded = self._run(batch, "logits").outputs["logits"]
        edges = np.diff(batch.targets.ravel() != IGNORED, prepend=False, append=False)
        runs = np.flatnonzero(edges).reshape(-1, 2).tolist() or [[0, 0]]
        rows = np.vstack([self.runtime.download(padded[begin:end]) for begin, end in runs])
        return finished_logits(rows, self.config)

    def logprobs(self, batch: Batch) -> Array:
        self.runtime.upload(self._loss_scales, [-1, 0])  # so each row's loss is its log-probability
        parts = []
        for segment, program in self._runs(replace(batch, weights=None), "logprobs"):
            losses = np.concatenate([self.runtime.download(x) for x in program.outputs.values()])
            trained, values = segment.targets != IGNORED, losses.ravel()
            parts.append(part := np.zeros(segment.shape, np.float32))
            picked = values.size < trained.size  # then the trained rows come first
            part[trained] = values[: segment.trained] if picked else values[trained.ravel()]
        return np.hstack(parts)

    def loss(self, batch: Batch) -> float:
        return self._mean_loss(batch, "loss", l2wrap=False)

    def backward(self, batch: Batch, l2wrap: bool = False) -> float:
        """Run forward and backward, and return the loss. The gradients stay on the device."""
        return self._mean_loss(batch, "gradients" if self.store.table else "loss", l2wrap)

    def loss_and_grads(self, batch: Batch, l2wrap: bool = False) -> tuple[float, Grads]:
        return self.backward(batch, l2wrap), self.store.grads()

    @property
    def last_program(self) -> Program:
        """The program that ran most recently."""
        return self._programs.last

    def carrier(self, B: int) -> Carrier:
        if B not in self._carriers:
            self._carriers[B] = Carrier(self.runtime, self.config, B)
        return self._carriers[B]

    def record(self, job: Job) -> Recorded:
        """The job's program, not yet compiled or placed. It takes `_run`'s inputs."""
        rows = job.shape[0] * job.shape[1]
        scored, picks = job.picked or rows, [job.picked, rows] if job.picked else []
        drops = self._drops(job)
        sizes = [rows, rows, scored, scored * job.weighted, rows * drops, *picks]
        inputs = self.runtime.zeros((sum(sizes),), INT32)
        edges = pairwise(np.cumsum([0, *sizes]).tolist())
        ids, positions, targets, weights, keys, *picked = (
            inputs[begin:end] for begin, end in edges
        )

        training = job.goal in ("gradients", "update")
        scope = self._scope(positions.reshape(*job.shape), training, job.accumulate)
        fp8 = self.precision == "fp8" and job.is_of_training
        scope = replace(scope, fp8=fp8, dropout_keys=keys if drops else None)
        if job.place != "whole":
            scope = replace(scope, carried=self.carrier(job.shape[0]).at(job.place))
        p, model, head = scope.p, Model(scope, self.recompute), Head(scope)

        x = model.forward(ids)
        if job.goal == "states":
            return Recorded(p, inputs)
        p.phase = "head"
        if job.goal == "logits":
            p.outputs["logits"] = head.logits(x)
            return Recorded(p, inputs)
        token_weights = replace(weights, dtype=FLOAT32) if job.weighted else None
        wanted = Targets(targets, token_weights, Picks(*picked) if picked else None)
        loss = None if job.goal == "logprobs" else self._loss
        dx = head.loss(x, wanted, self._loss_scales, loss, self._logits_per_slice)
        if training:
            p.phase = "backward"
            model.backward(dx)
        if job.goal == "update":
            p.phase, p.layer = "update", ""
            self._record_step_end(p)
        return Recorded(p, inputs)

    @abstractmethod
    def _record_step_end(self, p: Program) -> None:
        """Record what follows the backward pass of a step's last micro-batch."""

    def _drops(self, job: Job) -> bool:
        return bool(self.config.dropout) and job.drops and job.is_of_training

    def _scope(self, positions: Tensor, training: bool = False, accumulate: bool = False) -> Scope:
        p = Program(self.runtime, self.precision)
        return Scope(p, self.config, self.store, self._frozen, positions, training, accumulate)

    def _mean_loss(self, batch: Batch, goal: Goal, l2wrap: bool) -> float:
        self.runtime.upload(self._loss_scales, Totals.of([batch]).loss_scales(l2wrap))
        self._take(batch, goal, l2wrap)
        return float(self.runtime.download(self._loss)[0])

    def _take(self, batch: Batch, goal: Goal, l2wrap: bool, accumulate: bool = False) -> None:
        list(self._runs(batch, goal, l2wrap, accumulate))

    def _runs(
        self, batch: Batch, goal: Goal, l2wrap: bool = False, accumulate: bool = False
    ) -> Iterator[tuple[Batch, Program]]:
        """Run the batch whole, or in segments that each add their share, and yield each run."""
        segments = segments_of(self.config, batch)
        if len(segments) == 1:
            yield batch, self._run(batch, goal, l2wrap, accumulate)
            return
        if not accumulate:
            self.runtime.clear(self._loss)
            if goal in ("gradients", "update"):
                self.runtime.clear(self.store.grad)
        for index, own_goal in self.carrier(batch.shape[0]).walk(len(segments), goal):
            segment = segments[index]
            yield segment, self._run(segment, own_goal, l2wrap, True, "later" if index else "first")

    def _run(
        self,
        batch: Batch,
        goal: Goal,
        l2wrap: bool = False,
        accumulate: bool = False,
        place: Place = "whole",
    ) -> Program:
        targets, takes_all = batch.targets.ravel(), l2wrap or goal in ("states", "logits")
        targets, *picks = [targets] if takes_all else pick_trained(targets)
        weights = []
        if batch.weights is not None:  # their bits travel among the integers
            scored = batch.weights.ravel()[picks[0] if picks else ...]
            weights.append(scored.astype(np.float32).view(np.int32))
        job = Job(batch.shape, goal, accumulate, targets.size if picks else 0, place, bool(weights))
        keys = [] if batch.dropout_keys is None else [batch.dropout_keys]
        job = job._replace(drops=bool(keys))
        keys *= self._drops(job)
        inputs = batch.input_ids, batch.positions, targets, *weights, *keys, *picks
        return self._programs.run(job, lambda: self.record(job), inputs, self.inspector)
