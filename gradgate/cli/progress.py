"""What `gradgate train` shows: a live bar on a terminal, and plain lines anywhere else."""

import sys
from collections.abc import Iterable

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from gradgate.backends import Backend
from gradgate.terminal import note, say
from gradgate.training.loop import StepRecord
from gradgate.training.plan import Plan
from oracle.spec.parameters import parameter_count


def show_plan(plan: Plan, backend: Backend) -> None:
    config, corpus, settings = plan.config, plan.corpus, plan.settings
    name, attention = "RWKV-7", ""
    if config.attention_blocks:
        reach = f"chunk {config.chunk}, top-k {config.top_k}" if config.top_k else "dense"
        name, attention = "RWKV-X", f" and {config.attention_blocks} attention ({reach})"
    parameters = parameter_count(config)
    epochs = settings.steps * settings.rows_per_step / corpus.rows_per_epoch(settings.seq_len)
    say(
        f"Model  {name}, {parameters:,} parameters: width {config.width}, "
        f"{config.rwkv_blocks} RWKV blocks{attention}"
    )
    say(f"Data   {corpus.training.size:,} tokens to train on, {corpus.held_out.size:,} held out")
    say(
        f"Steps  {settings.steps:,} of {settings.rows_per_step} x {settings.seq_len} tokens "
        f"({epochs:.2f} epochs)"
    )
    say(f"Using  {backend}")


def follow(records: Iterable[StepRecord], steps: int, log_every: int) -> None:
    """Show each step as it is taken."""
    on_terminal = sys.stdout.isatty()
    bar = Progress(
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(soft_wrap=True),
        refresh_per_second=4,
        redirect_stderr=sys.stderr.isatty(),
        disable=not on_terminal,
    )
    task = bar.add_task("", total=steps)
    skipped = 0
    with bar:
        for record in records:
            status = f"loss {record.loss:.4f}  {record.tokens_per_s:,.0f} tokens/s"
            bar.update(task, completed=record.step, description=status)
            where = f"step {record.step:>{len(str(steps))}}/{steps}"
            if not on_terminal and (record.step % log_every == 0 or record.step in (1, steps)):
                say(f"{where}  {status}  lr {record.lr:.2e}  grad norm {record.grad_norm:.3f}")
            if not record.applied:
                skipped += 1
                note(f"Step {record.step} was skipped: its loss or gradient is not finite.")
            if record.held_out_loss is not None:
                say(f"{where}  held-out loss {record.held_out_loss:.4f}")
            if record.checkpoint:
                say(f"{where}  saved {record.checkpoint}")
    if skipped:
        note(f"{skipped} of {steps} steps were skipped and changed nothing; try a lower --lr.")
