"""What `train` and `eval` show: a live bar on a terminal, and plain lines anywhere else."""

import sys
from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from gradgate.oracle.spec.batch import Batch
from gradgate.terminal import note, say
from gradgate.training.loop import StepRecord


def counted(batches: Iterable[Batch], tokens: int) -> Iterator[Batch]:
    """The same batches, behind a bar that counts their trained tokens."""
    with _bar(transient=True) as bar:
        task = bar.add_task("tokens", total=tokens)
        for batch in batches:
            yield batch
            bar.advance(task, batch.trained)


def follow(records: Iterable[StepRecord], steps: int, log_every: int, taken: int = 0) -> None:
    """Show each step after those already `taken`."""
    on_terminal, bar = sys.stdout.isatty(), _bar()
    task = bar.add_task("", total=steps, completed=taken)
    skipped = 0
    with bar:
        for record in records:
            status = f"loss {record.loss:.4f}  {record.tokens_per_s:,.0f} tokens/s"
            bar.update(task, completed=record.step, description=status)
            where = f"step {record.step:>{len(str(steps))}}/{steps}"
            logged = record.step % log_every == 0 or record.step in (taken + 1, steps)
            if logged and not on_terminal:
                say(f"{where}  {status}  lr {record.lr:.2e}  grad norm {record.grad_norm:.3f}")
            if not record.tokens:
                note(f"Step {record.step} was skipped: it has no token to train on.")
            elif not record.applied:
                skipped += 1
                note(f"Step {record.step} was skipped: its loss or gradient is not finite.")
            if record.held_out_loss is not None:
                say(f"{where}  held-out loss {record.held_out_loss:.4f}")
            if record.checkpoint:
                say(f"{where}  saved {record.checkpoint}")
    if skipped:
        tried = record.step - taken
        note(f"{skipped} of {tried} steps were skipped and changed nothing; try a lower --lr.")


def _bar(transient: bool = False) -> Progress:
    return Progress(
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(soft_wrap=True),
        refresh_per_second=4,
        transient=transient,
        redirect_stderr=sys.stderr.isatty(),
        disable=not sys.stdout.isatty(),
    )
