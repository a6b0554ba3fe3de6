"""A model's forward and backward passes on the kernels. How it is updated is left open."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Generic, TypeVar

import numpy as np

from gradgate.gpu.graph.placement import REST_CALLS
from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import Inspector, Programs, Recorded
from gradgate.gpu.head import LOGITS_PER_SLICE, Head, Picks, pick_trained
from gradgate.gpu.jobs import Goal, Job, Place, recomputed_layers
from gradgate.gpu.layers import Scope
from gradgate.gpu.ops.adamw import settings_of
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.rwkv.model import Rwkv, rwkv_runs
from gradgate.gpu.segments import Seams, segments_of
from gradgate.gpu.tensor import FLOAT32, FLOAT64, INT32, Tensor
from gradgate.gpu.transformer.model import Transformer, check_sizes
from gradgate.gpu.transformer.projection import transformer_runs
from gradgate.gpu.weights.frozen import FrozenStore
from gradgate.gpu.weights.layout import Runs
from gradgate.gpu.weights.trainable import Store
from gradgate.oracle.spec.batch import Batch, loss_weights
from gradgate.oracle.spec.config import AdamW, ModelConfig, Precision, RwkvConfig
from gradgate.oracle.spec.nf4 import StoredWeights

AnyStore = TypeVar("AnyStore", bound=Store)


def runs_of(config: ModelConfig) -> Runs:
    """The parameters that must be neighbours. Sizes that the kernels do not take are refused."""
    if isinstance(config, RwkvConfig):
        return rwkv_runs(config)
    check_sizes(config)
    return transformer_runs(config)


class Passes(ABC, Generic[AnyStore]):
    """Weights stay on the device. A job is recorded once, and from then on is one graph replay.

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
        recompute: bool | int = False,
        scratch_bytes: int = 0,
        inspector: Inspector | None = None,
        rest_calls: int | None = REST_CALLS,
        logits_per_slice: int = LOGITS_PER_SLICE,
    ) -> None:
        self.runtime, self.config, self.inspector = runtime, config, inspector
        self.precision: Precision = precision
        self.store = self._new_store(weights)
        self._frozen = FrozenStore(runtime, config, weights, precision, runs_of(config), inspector)
        self.recompute = recomputed_layers(config, recompute)
        self._logits_per_slice = logits_per_slice
        self._programs = Programs(runtime, rest_calls, scratch_bytes)
        self._seams: dict[int, Seams] = {}
        # Whatever changes between steps lives on the device, where a graph can see it change.
        self._loss_weights = runtime.zeros((2,), FLOAT32)
        self._settings = runtime.tensor(settings_of(AdamW(lr=0), 0), FLOAT64)
        self._updates = runtime.zeros((1,), INT32)
        self._report = runtime.zeros((3,), FLOAT32)  # loss, gradient norm, applied

    def loss(self, batch: Batch) -> float:
        return self._loss(batch, "loss", l2wrap=False)

    def reserve(self) -> None:
        """Take now what the first step would: the memory of the gradients and the moments."""
        _ = self.store.grad, self.store.optimised, self.store.groups

    @property
    def last_program(self) -> Program:
        """The program that ran most recently."""
        return self._programs.last

    def seams(self, B: int) -> Seams:
        assert isinstance(self.config, RwkvConfig)
        if B not in self._seams:
            self._seams[B] = Seams(self.runtime, self.config, B)
        return self._seams[B]

    def record(self, job: Job) -> Recorded:
        """The job's program, not yet compiled or placed. It takes `_run`'s integers."""
        rows = job.shape[0] * job.shape[1]
        sizes = [rows, rows, *([job.picked, job.picked, rows] if job.picked else [rows])]
        integers = self.runtime.zeros((sum(sizes),), INT32)
        edges = pairwise(np.cumsum([0, *sizes]).tolist())
        ids, positions, targets, *picked = (integers[begin:end] for begin, end in edges)

        training = job.goal in ("gradients", "update")
        scope = self._scope(positions.reshape(*job.shape), training, job.accumulate)
        if job.place != "whole":
            scope = replace(scope, seams=self.seams(job.shape[0]).at(job.place))
        p, model, head = scope.p, self._model(scope), Head(scope, self.config)

        x = model.forward(ids)
        if job.goal == "seams":
            return Recorded(p, integers)
        p.phase = "head"
        if job.goal == "logits":
            p.outputs["logits"] = head.logits(x)
            return Recorded(p, integers)
        picks, loss = Picks(*picked) if picked else None, self._report[:1]
        dx = head.loss(x, targets, picks, self._loss_weights, loss, self._logits_per_slice)
        if training:
            p.phase = "backward"
            model.backward(dx)
        if job.goal == "update":
            p.phase = "update"
            self._record_update(p)
        return Recorded(p, integers)

    @abstractmethod
    def _new_store(self, weights: StoredWeights) -> AnyStore:
        """For the trainable parameters."""

    @abstractmethod
    def _record_update(self, p: Program) -> None:
        """What follows the backward pass of a step's last micro-batch."""

    def _accumulate(self, batches: Sequence[Batch], l2wrap: bool) -> None:
        """A step's micro-batches, by the loss weights that are on the device."""
        for index, batch in enumerate(batches):
            last = index == len(batches) - 1
            self._take(batch, "update" if last else "gradients", l2wrap, accumulate=index > 0)

    def _scope(self, positions: Tensor, training: bool = False, accumulate: bool = False) -> Scope:
        p = Program(self.runtime, self.precision)
        return Scope(p, self.store, self._frozen, positions, training, accumulate)

    def _model(self, scope: Scope) -> Rwkv | Transformer:
        if isinstance(self.config, RwkvConfig):
            return Rwkv(scope, self.config, self.recompute)
        return Transformer(scope, self.config, self.recompute)

    def _loss(self, batch: Batch, goal: Goal, l2wrap: bool) -> float:
        self.runtime.upload(self._loss_weights, loss_weights([batch], l2wrap))
        self._take(batch, goal, l2wrap)
        return float(self.runtime.download(self._report)[0])

    def _take(self, batch: Batch, goal: Goal, l2wrap: bool, accumulate: bool = False) -> None:
        """The batch whole, or in segments that each add their share."""
        segments = segments_of(self.config, batch)
        if len(segments) == 1:
            self._run(batch, goal, l2wrap, accumulate)
            return
        if not accumulate:
            self.runtime.clear(self._report)
            if goal != "loss":
                self.runtime.clear(self.store.grad)
        for index, own_goal in self.seams(batch.shape[0]).walk(len(segments), goal):
            self._run(segments[index], own_goal, l2wrap, True, "later" if index else "first")

    def _run(
        self,
        batch: Batch,
        goal: Goal,
        l2wrap: bool = False,
        accumulate: bool = False,
        place: Place = "whole",
    ) -> Program:
        targets, takes_all = batch.targets.ravel(), l2wrap or goal in ("seams", "logits")
        targets, *picks = [targets] if takes_all else pick_trained(targets)
        job = Job(batch.shape, goal, accumulate, targets.size if picks else 0, place)
        integers = batch.input_ids, batch.positions, targets, *picks
        return self._programs.run(job, lambda: self.record(job), integers, self.inspector)
