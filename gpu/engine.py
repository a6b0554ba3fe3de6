"""The `cuda` and `emulated` back ends: the kernels behind the engine protocol."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from gpu.frozen import FrozenStore
from gpu.head import LOGITS_PER_SLICE, Head, Picks, pick_trained
from gpu.jobs import Goal, Job, Place, recomputed_layers
from gpu.layers import Scope
from gpu.ops.adamw import adamw_decide, adamw_update, settings_of
from gpu.parameters import ParameterStore
from gpu.placement import REST_CALLS
from gpu.program import Program
from gpu.programs import Inspector, Programs, Recorded
from gpu.runtimes.base import Runtime
from gpu.rwkv.model import Rwkv, rwkv_runs
from gpu.segments import Seams, segments_of
from gpu.tensor import FLOAT32, FLOAT64, INT32, Tensor, real_dtype
from gpu.transformer.decoder import KernelDecoder
from gpu.transformer.model import Transformer, check_sizes
from gpu.transformer.projection import transformer_runs
from oracle.spec.arrays import Array, Grads, Weights
from oracle.spec.batch import Batch, loss_weights
from oracle.spec.config import AdamW, ModelConfig, Precision, RwkvConfig
from oracle.spec.engine import Decoder, OptimizerState, StepReport
from oracle.spec.errors import GradgateError
from oracle.spec.nf4 import StoredWeights


class KernelEngine:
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
        if isinstance(config, RwkvConfig):
            runs = rwkv_runs(config)
        else:
            check_sizes(config)
            runs = transformer_runs(config)
        self.store = ParameterStore(runtime, config, precision, runs)
        self.store.write_weights(weights)
        self._frozen = FrozenStore(runtime, config, weights, precision, runs, inspector)
        self.recompute = recomputed_layers(config, recompute)
        self._logits_per_slice = logits_per_slice
        self._programs = Programs(runtime, rest_calls, scratch_bytes)
        self._seams: dict[int, Seams] = {}
        # Whatever changes between steps lives on the device, where a graph can see it change.
        self._loss_weights = runtime.zeros((2,), FLOAT32)
        self._settings = runtime.tensor(settings_of(AdamW(lr=0), 0), FLOAT64)
        self._updates = runtime.zeros((1,), INT32)
        self._report = runtime.zeros((3,), FLOAT32)  # loss, gradient norm, applied

    def logits(self, batch: Batch) -> Array:
        padded = self.runtime.download(self._run(batch, "logits").outputs["logits"])
        return padded.reshape(*batch.shape, -1)[..., : self.config.vocab_size].astype(np.float32)

    def loss(self, batch: Batch) -> float:
        return self._loss(batch, "loss", l2wrap=False)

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
        for index, batch in enumerate(batches):
            last = index == len(batches) - 1
            self._take(batch, "update" if last else "gradients", l2wrap, accumulate=index > 0)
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
        rows, store = job.shape[0] * job.shape[1], self.store
        sizes = [rows, rows, *([job.picked, job.picked, rows] if job.picked else [rows])]
        integers = self.runtime.zeros((sum(sizes),), INT32)
        edges = pairwise(np.cumsum([0, *sizes]).tolist())
        ids, positions, targets, *picked = (integers[begin:end] for begin, end in edges)

        training = job.goal in ("gradients", "update")
        scope = self._scope(positions.reshape(*job.shape), training, job.accumulate)
        if job.place != "whole":
            scope = replace(scope, seams=self.seams(job.shape[0]).at(job.place))
        p, model, head = scope.p, self._model(scope), Head(scope, self.config)
        loss, verdict = self._report[:1], self._report[1:]

        x = model.forward(ids)
        if job.goal == "seams":
            return Recorded(p, integers)
        p.phase = "head"
        if job.goal == "logits":
            p.outputs["logits"] = head.logits(x)
            return Recorded(p, integers)
        picks = Picks(*picked) if picked else None
        dx = head.loss(x, targets, picks, self._loss_weights, loss, self._logits_per_slice)
        if training:
            p.phase = "backward"
            model.backward(dx)
        if job.goal == "update":
            p.phase = "update"
            shared = self._settings, self._updates, verdict
            factors = adamw_decide(p, store.grad, loss, *shared)
            adamw_update(p, store.optimised, store.grad, store.groups, *shared, factors)
        return Recorded(p, integers)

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
