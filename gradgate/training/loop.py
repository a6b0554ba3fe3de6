"""The training loop, the same for every model and back end."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import cast

import numpy as np

from gradgate.backends import Backend, RunRequirements
from gradgate.distributed.coordinator import Coordinator
from gradgate.formats.native.checkpoint import Progress, read_trained
from gradgate.formats.native.metrics import Metrics, append_metrics, as_json
from gradgate.formats.weights import LazyWeights
from gradgate.inference import mean_loss
from gradgate.models import Source
from gradgate.models.memory import check_oracle_fits
from gradgate.objectives.cross_entropy import CrossEntropy
from gradgate.oracle.spec.arrays import Weights
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.optimizers import OptimizerState
from gradgate.terminal import say
from gradgate.training.audits import AuditFailedError, Audits
from gradgate.training.identity import on_machine
from gradgate.training.planning.plan import Plan
from gradgate.training.saving.saves import Saves

SAVE_EVERY_S = 15 * 60
MOST_NON_FINITE = 3  # steps in a row, at which a run has diverged


@dataclass(frozen=True)
class StepRecord:
    """What one step did. All but `checkpoint` is its line in metrics.jsonl."""

    step: int
    loss: float
    lr: float
    grad_norm: float
    tokens: int
    tokens_per_s: float
    applied: bool
    held_out_loss: float | None
    audit_error: float | None  # NaN until the findings are in
    checkpoint: Path | None = None

    def metrics(self) -> Metrics:
        """The values as metrics.jsonl has them, with None for what is not finite."""
        return as_json({k: v for k, v in vars(self).items() if k != "checkpoint" and v is not None})


class Loop:
    """A run's steps, evaluations and saves. Making one loads the model as it was last saved."""

    def __init__(
        self,
        plan: Plan,
        backend: Backend,
        saves: Saves,
        model: Coordinator,
        audit_every: int | None = None,
    ) -> None:
        config, ranks = plan.config, model.size
        self.settings = settings = plan.settings.dealt_to(ranks)
        self.identity = on_machine(plan.identity(backend.precision), backend, ranks)
        if backend.name == "cpu":
            plan = replace(plan, data=plan.data.without_padding())
            shape = plan.data.training.largest_shape(settings)
            check_oracle_fits(config, backend.precision, shape, settings.optimizer_type)
        if saved := saves.latest and read_trained(saves.latest):  # so no weights are drawn
            weights = LazyWeights.joined(plan.source.weights, saved[0])
            plan = replace(plan, source=replace(plan.source, weights=weights))
        self._plan, self.saves, self._model = plan, saves, model
        self.audits = Audits(model, saves, audit_every, settings.steps) if backend.runtime else None
        self._objective = CrossEntropy(settings.l2wrap)
        self._non_finite = 0  # steps since the last update, less those without targets
        self._saved_at = self._reading_s = 0.0
        self._batches_at = lru_cache(1)(partial(plan.batches_at, settings=settings))
        requirements = RunRequirements(
            config,
            plan.data.shapes(settings),
            settings.micro_batches,
            plan.recompute,
            plan.memory_limit,
            settings.optimizer_type,
        )
        model.load(requirements, plan.starting_weights, say)
        if start := saved or _adapters_state(plan.source):
            model.restore(*start)
            if not saved:
                title = settings.optimizer_type.title
                say(f"{title} goes on from the adapter's moments, after {model.updates:,} updates.")

    def run(
        self, claim: Callable[[], None], stopping: Callable[[], object]
    ) -> Generator[Metrics, None, None]:
        """Take the steps that are left, yielding each one's metrics once they are on the disk.

        `claim` is called when a step has worked. Once `stopping`, it saves and ends. It also saves
        if it is closed or anything fails between two steps, but never while it may be diverging.
        """
        with suppress(GeneratorExit):
            yield from self._steps(claim, stopping)
        self._hear_audit()

    def _steps(
        self, claim: Callable[[], None], stopping: Callable[[], object]
    ) -> Generator[Metrics, None, None]:
        settings, folder = self.settings, self.saves.folder
        first = self.saves.progress.step + 1
        self._saved_at, overdue = time.monotonic(), False
        for step in range(first, settings.steps + 1):
            last, due = step == settings.steps, settings.saves_at(step)
            record = self._take(step, settings.evaluates_at(step))
            self._last_record = record
            if step == first:
                claim()
            with self._saving_on_failure(record):
                place = append_metrics(folder.metrics_path, metrics := record.metrics())
            is_awaited = self.audits and self.audits.follow(metrics, place)
            self._hear_audit(wait=bool(is_awaited or self._non_finite))
            with self._saving_on_failure(record):
                if record.applied:  # so the weights that were last saved are good
                    self.saves.rotate()

            due = due or overdue or bool(stopping())
            late = time.monotonic() - self._saved_at >= SAVE_EVERY_S
            if due or late or self.saves.is_beaten_by(record.held_out_loss):
                if record.audit_error is None and not stopping():
                    self._hear_audit()  # before a newer checkpoint displaces the one it covers
                record = self._saved_if_sound(record, interim=not due)
            overdue = due and not record.checkpoint
            with self._saving_on_failure(record):
                yield metrics
                started = time.perf_counter()
                if not last:
                    self._batches_at(step + 1)
                self._reading_s = time.perf_counter() - started

            if self._non_finite >= MOST_NON_FINITE or (last and not record.checkpoint):
                raise self._divergence(step)
            if stopping() and (record.checkpoint or self._saved_if_sound(record).checkpoint):
                break

    def _hear_audit(self, wait: bool = True) -> None:
        """Take in any findings. Whatever ends the run here, all but a first step is saved."""
        if not self.audits:
            return
        record = self._last_record
        try:
            with self._saving_on_failure(record) if record.step > 1 else nullcontext():
                self.audits.settle(wait)
        except AuditFailedError as failure:
            raise self.audits.conclude(failure) from None

    def _take(self, step: int, evaluates: bool) -> StepRecord:
        data, settings = self._plan.data, self.settings
        is_suspect = self._non_finite == MOST_NON_FINITE - 1  # a kernel may be the cause
        is_audited = self.audits and self.audits.begin(step, is_suspect)
        started = time.perf_counter()
        batches, optimizer = self._batches_at(step), settings.optimizer_at(step)
        upcoming = partial(self._batches_at, step + 1) if step < settings.steps else tuple
        report = self._objective.step(self._model, batches, optimizer, upcoming)
        seconds = time.perf_counter() - started + self._reading_s

        tokens = sum(batch.trained for batch in batches)
        self._non_finite = 0 if report.applied else self._non_finite + bool(tokens)
        held_out = data.held_out_batches(settings) if evaluates else ()
        return StepRecord(
            step=step,
            loss=report.loss,
            lr=optimizer.lr,
            grad_norm=report.grad_norm,
            tokens=tokens,
            tokens_per_s=tokens / seconds,
            applied=report.applied,
            held_out_loss=mean_loss(self._model.losses(held_out)),
            audit_error=math.nan if is_audited else None,
        )

    @contextmanager
    def _saving_on_failure(self, record: StepRecord) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # A failure to save is reported only if there is no earlier error.
            ignored = () if isinstance(error, GeneratorExit) else (GradgateError,)
            if self.saves.progress.step < record.step:
                with suppress(*ignored):
                    self._saved_if_sound(record)
            raise

    def _saved_if_sound(self, record: StepRecord, interim: bool = False) -> StepRecord:
        """Save unless the weights may have diverged -> the record, with any checkpoint."""
        if not self._is_sound(record):
            return record
        progress = Progress(record.step, self.identity, record.held_out_loss)
        path = self.saves.write(progress, *self._model.trained_state(), interim)
        self._saved_at = time.monotonic()
        return replace(record, checkpoint=path)

    def _is_sound(self, record: StepRecord) -> bool:
        """Whether the new weights give a finite loss. A step's own is from before its update."""
        if self._non_finite and not self._only_the_last_batches_failed(record.step):
            return False
        loss = record.held_out_loss
        if loss is None:
            with np.errstate(all="ignore"):
                [(loss, _)] = self._model.losses([self._plan.data.probe(self.settings)])
        return math.isfinite(loss)

    def _only_the_last_batches_failed(self, step: int) -> bool:
        """Whether the run's last steps failed because of their data, and not of the weights.

        No step follows to tell, so one that worked is taken again at a rate of 0.
        """
        settings, worked = self.settings, step - self._non_finite
        if step < settings.steps or self._non_finite >= MOST_NON_FINITE or not worked:
            return False
        batches, still = self._batches_at(worked), replace(settings.optimizer_at(worked), lr=0)
        return self._objective.step(self._model, batches, still, lambda: batches).applied

    def _divergence(self, step: int) -> GradgateError:
        """The error that ends the run. No checkpoint of the diverged weights keeps its name."""
        self.saves.withdraw(self._model.updates)
        if self._non_finite > 1:
            cause = f"the loss or gradient was not finite in {self._non_finite} steps in a row"
        else:
            cause = f"its {'loss or gradient' if self._non_finite else 'new loss'} is not finite"
        if good := self.saves.latest:
            remedy = f"The last good checkpoint is {good}; give it as --model, with a lower --lr."
        elif self._model.updates:
            remedy = "There is no good checkpoint; start again with a lower --lr."
        else:
            remedy = "There is no checkpoint, and no step has worked; check the model's weights."
        if self.audits:
            remedy += " To rule out a kernel, take those steps again with --audit-every 1."
        return GradgateError(f"The run has diverged at step {step}: {cause}. {remedy}")


def _adapters_state(source: Source) -> tuple[Weights, OptimizerState] | None:
    """The weights and moments of a starting adapter that comes with AdamW's state.

    Moments of zero count as none: with any updates, they would make the first steps too long.
    """
    state = source.optimizer
    if state and state.updates and any(v.any() for v in state.moments["v"].values()):
        return cast(Weights, LazyWeights.joined(source.weights).only(state.moments["v"])), state
    return None
