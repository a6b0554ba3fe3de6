"""The training loop, the same for every model and back end."""

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from gradgate.backends import Backend
from gradgate.formats.adapter import write_adapter
from gradgate.formats.checkpoint import Checkpoint, write_checkpoint
from gradgate.formats.run_folder import RunFolder
from gradgate.inference import mean_loss
from gradgate.training.memory import check_oracle_fits
from gradgate.training.plan import Plan
from oracle.spec.transformer import TransformerConfig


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
        config, settings = plan.config, plan.settings
        if backend.name == "cpu":
            plan = replace(plan, data=plan.data.without_padding())
            check_oracle_fits(config, backend.precision, plan.data.training.largest_shape(settings))
        self._plan = plan
        self._engine = backend.training_engine(
            config,
            plan.starting_weights,
            plan.data.shapes(settings),
            settings.accumulation_steps,
            say,
            plan.recompute,
            plan.memory_limit,
        )

    def run(self, folder: RunFolder) -> Iterator[StepRecord]:
        """Take every step, yielding each once it is on the disk."""
        settings = self._plan.settings
        for step in range(1, settings.steps + 1):
            started = time.perf_counter()
            batches, adamw = (
                self._plan.data.training.batches_at(step, settings),
                settings.adamw_at(step),
            )
            report = self._engine.step(batches, adamw, l2wrap=settings.l2wrap)
            seconds = time.perf_counter() - started

            last = step == settings.steps
            evaluates = last or step % settings.eval_every == 0
            saves = last or step % settings.save_every == 0
            held_out = self._plan.data.held_out_batches(settings) if evaluates else ()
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
            if saves:
                self._save(folder, step)
            yield record

    def _save(self, folder: RunFolder, step: int) -> None:
        source, weights = self._plan.source, self._engine.weights()
        checkpoint = Checkpoint(
            config=source.config,
            weights=weights | source.unused,
            tokenizer=self._plan.tokenizer.definition,
            step=step,
            settings=asdict(self._plan.settings),
            companions=source.companions,
            base=source.base,
            base_digest=source.base_digest,
        )
        write_checkpoint(folder.checkpoint_path(step), checkpoint, self._engine.optimizer_state())
        if isinstance(source.config, TransformerConfig) and source.config.lora:
            base = str(source.base)
            write_adapter(folder.adapter_path, source.config, weights, base, source.companions)
