"""The callbacks that every run has. Each is a context manager that gives the function to call."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gradgate.formats.native.metrics import Metrics
from gradgate.formats.native.run_folder import RunFolder
from gradgate.progress import bar, shows_bars
from gradgate.terminal import note, say
from gradgate.training.saving.curve import Curve
from gradgate.training.saving.saves import Saves

Callback = Callable[[Metrics], object]


@contextmanager
def progress_display(saves: Saves, steps: int, log_every: int) -> Iterator[Callback]:
    """Show the steps on a bar, or else on a line every `log_every` steps."""
    first, has_bar, skipped, step = saves.progress.step + 1, shows_bars(), 0, 0

    def show(metrics: Metrics) -> None:
        nonlocal skipped, step
        values = {key: math.nan if value is None else value for key, value in metrics.items()}
        step = metrics["step"]
        status = "loss {loss:.4f}  {tokens_per_s:,.0f} tokens/s".format_map(values)
        update(step, status)
        where = f"step {step:>{len(str(steps))}}/{steps}"
        if not has_bar and (step % log_every == 0 or step in (first, steps)):
            say(f"{where}  {status}  lr {values['lr']:.2e}  grad norm {values['grad_norm']:.3f}")
        if not metrics["tokens"]:
            note(f"Step {step} was skipped: it has no token to train on.")
        elif not metrics["applied"]:
            skipped += 1
            note(f"Step {step} was skipped: its loss or gradient is not finite.")
        if "held_out_loss" in values:
            say(f"{where}  held-out loss {values['held_out_loss']:.4f}")
        if saves.progress.step == step:
            say(f"{where}  saved {saves.latest}")

    with bar(steps, first - 1) as update:
        yield show
    if skipped:
        tried = step - first + 1
        note(f"{skipped} of {tried} steps were skipped and changed nothing; try a lower --lr.")


@contextmanager
def loss_curve(folder: RunFolder) -> Iterator[Callback]:
    """Redraw the loss curve now and then, and once more at the end."""
    curve = Curve(folder.path)
    try:
        yield lambda _: curve.refresh()
    finally:
        if folder.is_claimed:
            curve.finish()
