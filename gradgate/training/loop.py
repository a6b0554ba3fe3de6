"""The training loop, the same for every model and back end."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from gradgate.backends import Backend
from gradgate.formats.checkpoint import Checkpoint, write_checkpoint
from gradgate.formats.run_folder import RunFolder
from gradgate.training.memory import check_oracle_fits
from gradgate.training.plan import Plan
from oracle.spec.batch import Batch
from oracle.spec.engine import Engine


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
    checkpoint: Path | None

    def metrics(self) -> dict[str, float]:
        return {k: v for k, v in vars(self).items() if k != "checkpoint" and v is not None}


class Trainer:
    """Making one runs the gate and puts the model on its back end."""

    def __init__(self, plan: Plan, backend: Backend, say: Callable[[str], None]) -> None:
        settings = plan.settings
        if backend.name == "cpu":
            check_oracle_fits(plan.config, settings, backend.precision)
        shape = (settings.batch_size, settings.seq_len)
        backend.gate(plan.config, shape, settings.accumulation_steps, say)
        start = plan.starting_point()
        self._plan = plan
        self._unused = start.unused
        self._engine = backend.engine(plan.config, start.weights)

    def run(self, folder: RunFolder) -> Iterator[StepRecord]:
        """Take every step, yielding each once it is on the disk."""
        settings, corpus = self._plan.settings, self._plan.corpus
        for step in range(1, settings.steps + 1):
            started = time.perf_counter()
            batches, adamw = corpus.batches_at(step, settings), settings.adamw_at(step)
            report = self._engine.step(batches, adamw, l2wrap=True)
            seconds = time.perf_counter() - started

            last = step == settings.steps
            evaluates = last or step % settings.eval_every == 0
            saves = last or step % settings.save_every == 0
            held_out = corpus.held_out_batches(settings) if evaluates else ()
            tokens = sum(batch.trained for batch in batches)
            record = StepRecord(
                step=step,
                loss=report.loss,
                lr=adamw.lr,
                grad_norm=report.grad_norm,
                tokens=tokens,
                tokens_per_s=tokens / seconds,
                applied=report.applied,
                held_out_loss=mean_loss(self._engine, held_out),
                checkpoint=folder.checkpoint_path(step) if saves else None,
            )
            folder.append_metrics(record.metrics())
            if record.checkpoint:
                self._save(record.checkpoint, step)
            yield record

    def _save(self, path: Path, step: int) -> None:
        checkpoint = Checkpoint(
            config=self._plan.config,
            weights=self._engine.weights() | self._unused,
            tokenizer=self._plan.tokenizer.definition,
            step=step,
            settings=asdict(self._plan.settings),
        )
        write_checkpoint(path, checkpoint, self._engine.optimizer_state())


@np.errstate(all="ignore")  # the result says so if anything overflowed
def mean_loss(engine: Engine, batches: Iterable[Batch]) -> float | None:
    """Cross-entropy per trained target, or None if there is none."""
    total, targets = 0.0, 0
    for batch in batches:
        total += engine.loss(batch) * batch.trained
        targets += batch.trained
    return total / targets if targets else None
