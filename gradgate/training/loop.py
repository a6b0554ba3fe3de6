"""The training loop, the same for every model and back end."""

import math
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from gradgate.backends import Backend, Demand
from gradgate.formats.checkpoint import Progress, read_trained
from gradgate.formats.metrics import append_metrics
from gradgate.formats.weights import LazyWeights
from gradgate.inference import mean_loss
from gradgate.sources import Source
from gradgate.training.identity import identity_of, on_machine
from gradgate.training.learner import Learner, Solo
from gradgate.training.memory import check_oracle_fits
from gradgate.training.plan import Plan
from gradgate.training.saves import Saves
from oracle.spec.arrays import Weights
from oracle.spec.engine import OptimizerState

if TYPE_CHECKING:
    from gradgate.parallel.team import Team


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
    checkpoint: Path | None = None

    def metrics(self) -> dict[str, float]:
        return {k: v for k, v in vars(self).items() if k != "checkpoint" and v is not None}


class Trainer:
    """Making one runs the gate and puts the model on its back end, as it was last saved.

    With a `team`, that is on all of its ranks, and `backend` is this one's.
    """

    def __init__(
        self,
        plan: Plan,
        backend: Backend,
        saves: Saves,
        say: Callable[[str], None],
        team: "Team | None" = None,
    ) -> None:
        config, ranks = plan.config, team.size if team else 1
        self._settings = settings = plan.settings.dealt_to(ranks)
        self.identity = on_machine(identity_of(plan, backend.precision), backend, ranks)
        if backend.name == "cpu":
            plan = replace(plan, data=plan.data.without_padding())
            check_oracle_fits(config, backend.precision, plan.data.training.largest_shape(settings))
        if saved := saves.latest and read_trained(saves.latest):  # so no weights are drawn
            weights = LazyWeights.joined(plan.source.weights, saved[0])
            plan = replace(plan, source=replace(plan.source, weights=weights))
        self._plan, self._saves, self._updates = plan, saves, 0
        self._batches_at = lru_cache(1)(partial(plan.data.training.batches_at, settings=settings))
        shapes = plan.data.shapes(settings)
        demand = Demand(config, shapes, settings.micro_batches, plan.recompute, plan.memory_limit)
        self._learner: Learner
        if team:
            self._learner = team.load(demand, plan.starting_weights, say)
        else:
            self._learner = Solo(backend.training_engine(demand, plan.starting_weights, say))
        if start := saved or _adapters_state(plan.source):
            self._learner.restore(*start)
            self._updates = start[1].updates
            if not saved:
                say(f"AdamW goes on from the adapter's moments, after {self._updates:,} updates.")

    def run(self, toml: str, stopping: Callable[[], object]) -> Generator[StepRecord, None, None]:
        """Take the steps that are left, yielding each once it is on the disk.

        The folder gets the run's `toml` when a step has worked. Once `stopping`, it saves and ends.
        """
        settings, folder = self._settings, self._saves.folder
        first = self._saves.progress.step + 1
        for step in range(first, settings.steps + 1):
            due = step == settings.steps or step % settings.save_every == 0
            record = self._take(step, evaluates=due or step % settings.eval_every == 0)
            if step == first:
                folder.claim(self.identity, toml)
            append_metrics(folder.metrics_path, record.metrics())
            due = due or bool(stopping())  # before anything is shown
            try:
                yield replace(record, checkpoint=self._save(record)) if due else record
            finally:  # Ctrl-C also ends whatever reads the output, so showing the step may fail
                if (stops := stopping()) and not due:
                    self._save(record)
            if stops:
                return

    def _take(self, step: int, evaluates: bool) -> StepRecord:
        data, settings = self._plan.data, self._settings
        started = time.perf_counter()
        batches, adamw = self._batches_at(step), settings.adamw_at(step)
        upcoming = partial(self._batches_at, step + 1)
        report = self._learner.step(batches, adamw, settings.l2wrap, upcoming)
        seconds = time.perf_counter() - started

        self._updates += report.applied
        tokens = sum(batch.trained for batch in batches)
        held_out = data.held_out_batches(settings) if evaluates else ()
        return StepRecord(
            step=step,
            loss=report.loss,
            lr=adamw.lr,
            grad_norm=report.grad_norm,
            tokens=tokens,
            tokens_per_s=tokens / seconds,
            applied=report.applied,
            held_out_loss=mean_loss(self._learner.losses(held_out)),
        )

    def _save(self, record: StepRecord) -> Path:
        loss, (weights, m, v) = record.held_out_loss, self._learner.trained_tensors()
        known = loss is not None and math.isfinite(loss)
        progress = Progress(record.step, self.identity, loss if known else None)
        return self._saves.write(progress, weights, OptimizerState(self._updates, m, v))


def _adapters_state(source: Source) -> tuple[Weights, OptimizerState] | None:
    """The weights and moments of a starting adapter that comes with AdamW's state.

    Moments of zero count as none: with any updates, they would make the first steps too long.
    """
    moments = source.moments
    if moments and moments.updates and any(v.any() for v in moments.v.values()):
        return cast(Weights, LazyWeights.joined(source.weights).only(moments.m)), moments
    return None
