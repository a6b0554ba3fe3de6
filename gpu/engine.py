"""The `cuda` and `emulated` back ends: the kernels behind the engine protocol."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from gpu.head import LOGITS_PER_SLICE, head_logits, head_loss
from gpu.layers import Scope
from gpu.ops.adamw import adamw_decide, adamw_update, settings_of
from gpu.parameters import ParameterStore
from gpu.placement import REST_CALLS, Scratch
from gpu.program import Program
from gpu.runtimes.base import Runtime
from gpu.rwkv.model import Rwkv
from gpu.tensor import FLOAT32, FLOAT64, INT32, Tensor
from oracle.spec.arrays import Array, Grads, Weights
from oracle.spec.batch import Batch, loss_weights
from oracle.spec.config import AdamW, Precision, RwkvConfig
from oracle.spec.engine import OptimizerState, StepReport
from oracle.spec.parameters import parameter_table

KEPT_PROGRAMS = 8


class Job(NamedTuple):
    """What one program does with a batch of this shape. Each goal includes those before it."""

    shape: tuple[int, int]
    goal: Literal["logits", "loss", "gradients", "update"]
    accumulate: bool = False


@dataclass
class Recorded:
    program: Program
    tokens: Tensor  # (3,B,T): input_ids, targets, positions
    replay: Callable[[], None] | None = None


class KernelEngine:
    """Weights stay on the device. A job is recorded once, and from then on is one graph replay.

    The last three arguments are for the gate. While `inspector` is set, it gets each program
    instead, and runs it op by op.
    """

    def __init__(
        self,
        runtime: Runtime,
        config: RwkvConfig,
        weights: Weights,
        precision: Precision,
        *,
        inspector: Callable[[Program], None] | None = None,
        rest_calls: int | None = REST_CALLS,
        logits_per_slice: int = LOGITS_PER_SLICE,
    ) -> None:
        self.runtime, self.config, self.inspector = runtime, config, inspector
        self.precision: Precision = precision
        self.store = ParameterStore(runtime, parameter_table(config), precision)
        self.store.write_weights(weights)
        self._logits_per_slice = logits_per_slice
        self._scratch = Scratch(runtime, rest_calls)
        self._recorded: dict[Job, Recorded] = {}
        # Whatever changes between steps lives on the device, where a graph can see it change.
        self._loss_weights = runtime.zeros((2,), FLOAT32)
        self._settings = runtime.tensor(settings_of(AdamW(lr=0), 0), FLOAT64)
        self._updates = runtime.zeros((1,), INT32)
        self._report = runtime.zeros((3,), FLOAT32)  # loss, gradient norm, applied

    def logits(self, batch: Batch) -> Array:
        program = self._run(Job(batch.shape, "logits"), batch)
        padded = self.runtime.download(program.outputs["logits"]).reshape(*batch.shape, -1)
        return padded[..., : self.config.vocab_size].astype(np.float32)

    def loss(self, batch: Batch) -> float:
        self.runtime.upload(self._loss_weights, loss_weights([batch], l2wrap=False))
        self._run(Job(batch.shape, "loss"), batch)
        return float(self.runtime.download(self._report)[0])

    def backward(self, batch: Batch, l2wrap: bool = False) -> float:
        """The loss. The gradients stay on the device."""
        self.runtime.upload(self._loss_weights, loss_weights([batch], l2wrap))
        self._run(Job(batch.shape, "gradients"), batch)
        return float(self.runtime.download(self._report)[0])

    def loss_and_grads(self, batch: Batch, l2wrap: bool = False) -> tuple[float, Grads]:
        return self.backward(batch, l2wrap), self.store.read(self.store.grad)

    def step(self, batches: Sequence[Batch], adamw: AdamW, l2wrap: bool = False) -> StepReport:
        if not batches:
            return StepReport(0.0, 0.0, applied=False)
        self.runtime.upload(self._loss_weights, loss_weights(batches, l2wrap))
        self.runtime.upload(self._settings, settings_of(adamw, sum(b.trained for b in batches)))
        for index, batch in enumerate(batches):
            last = index == len(batches) - 1
            self._run(Job(batch.shape, "update" if last else "gradients", index > 0), batch)
        loss, grad_norm, applied = self.runtime.download(self._report).tolist()
        return StepReport(loss, grad_norm, bool(applied))

    def weights(self) -> dict[str, Array]:
        return self.store.read(self.store.master)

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
        return next(reversed(self._recorded.values())).program

    def record(self, job: Job) -> Recorded:
        """The job's program, not yet compiled or placed."""
        p, store = Program(self.runtime, self.precision), self.store
        tokens = self.runtime.zeros((3, *job.shape), INT32)
        ids, targets, positions = tokens[0].reshape(-1), tokens[1].reshape(-1), tokens[2]
        training = job.goal in ("gradients", "update")
        scope = Scope(p, store, positions, self.config.width, training, job.accumulate)
        model, loss, verdict = Rwkv(scope, self.config), self._report[:1], self._report[1:]

        x = model.forward(ids)
        p.phase = "head"
        if job.goal == "logits":
            p.outputs["logits"] = head_logits(model.root, x)
            return Recorded(p, tokens)
        V = self.config.vocab_size
        dx = head_loss(model.root, x, targets, V, self._loss_weights, loss, self._logits_per_slice)
        if training:
            p.phase = "backward"
            model.backward(dx)
        if job.goal == "update":
            p.phase = "update"
            shared = self._settings, self._updates, verdict
            factors = adamw_decide(p, store.grad, loss, *shared)
            adamw_update(p, store.optimised, store.grad, store.groups, *shared, factors)
        return Recorded(p, tokens)

    def _run(self, job: Job, batch: Batch) -> Program:
        recorded = self._recorded.pop(job, None)
        if recorded is None:
            if len(self._recorded) == KEPT_PROGRAMS:  # forget the one unused for longest
                self.runtime.synchronize()
                del self._recorded[next(iter(self._recorded))]
            recorded = self.record(job)
            self._scratch.place(recorded.program)
            self.runtime.load(recorded.program.variants)
        self._recorded[job] = recorded

        self.runtime.upload(recorded.tokens, (batch.input_ids, batch.targets, batch.positions))
        if self.inspector:
            self.inspector(recorded.program)
        else:
            recorded.replay = recorded.replay or self.runtime.capture(recorded.program.launches)
            recorded.replay()
        return recorded.program
