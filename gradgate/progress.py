"""A progress bar for a terminal or a notebook. Anywhere else it shows nothing."""

import html
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

REFRESH_S = 0.25

Update = Callable[[int, str], None]  # takes how much is done, and a text to show beside that


def shows_bars() -> bool:
    return Console().is_jupyter or sys.stdout.isatty()


def bar(total: int, done: int = 0, transient: bool = False) -> AbstractContextManager[Update]:
    """Show a bar while the context lasts. A `transient` one is gone afterwards."""
    return (_in_notebook if Console().is_jupyter else _on_terminal)(total, done, transient)


@contextmanager
def _on_terminal(total: int, done: int, transient: bool) -> Iterator[Update]:
    progress = Progress(
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(soft_wrap=True),
        refresh_per_second=1 / REFRESH_S,
        transient=transient,
        redirect_stderr=sys.stderr.isatty(),
        disable=not sys.stdout.isatty(),
    )
    task = progress.add_task("", total=total, completed=done)
    with progress:
        yield lambda done, text: progress.update(task, completed=done, description=text)


@contextmanager
def _in_notebook(total: int, done: int, transient: bool) -> Iterator[Update]:
    """Update one output in place. Rich's own bar would need ipywidgets there."""
    text, shown_at = "", 0.0

    def content() -> dict[str, str]:
        line = f"{done:,}/{total:,}  {text}"
        markup = f'<progress value="{done}" max="{total}"></progress> {html.escape(line)}'
        return {"text/plain": line, "text/html": markup}

    def update(now_done: int, now_text: str) -> None:
        nonlocal done, text, shown_at
        done, text = now_done, now_text
        if time.monotonic() - shown_at >= REFRESH_S:
            output.update(content(), raw=True)
            shown_at = time.monotonic()

    output = import_module("IPython.display").display(content(), raw=True, display_id=True)
    try:
        yield update
    finally:
        output.update({"text/plain": ""} if transient else content(), raw=True)
