"""Trackers: other tools that show a run's metrics. None of them can stop a run."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, Self

from gradgate.formats.native.metrics import Metrics, read_metrics
from gradgate.formats.native.run_folder import METRICS
from gradgate.formats.native.tensorboard import Events
from gradgate.formats.native.wandb import WandbRun
from gradgate.training.config import TrainConfig


class Tracker(Protocol):
    """A tool's open record of one run. It is made from the run's folder."""

    def add(self, metrics: Metrics) -> None:
        """Take one more step."""

    def close(self, failed: bool) -> None:
        """Write what is left. The run has `failed` if an error is ending it."""


class Tracking:
    """A context manager and a callback, which feeds a tracker until that first fails."""

    def __init__(self, name: str, start: Callable[[Path], Tracker], folder: Path) -> None:
        self._name, self._start, self._folder = name, start, folder
        self._tracker: Tracker | None = None
        self._has_failed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._tracker:
            with self._warning_of_failure():
                self._tracker.close(failed=error is not None)

    def __call__(self, metrics: Metrics) -> None:
        if self._has_failed:
            return
        if self._tracker:
            with self._warning_of_failure():
                self._tracker.add(metrics)
        else:  # only now is there a folder, whose metrics include this step
            self.catch_up()

    def catch_up(self) -> None:
        """Start the tracker, and give it every step so far."""
        with self._warning_of_failure():
            self._tracker = self._start(self._folder)
            for metrics in read_metrics(self._folder / METRICS):
                self._tracker.add(metrics)

    @contextmanager
    def _warning_of_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            is_first, self._has_failed = not self._has_failed, True
            if is_first:
                reason = str(error).strip().partition("\n")[0] or type(error).__name__
                warnings.warn(f"The run goes on without {self._name}: {reason}", stacklevel=2)


def trackings(options: TrainConfig, folder: Path) -> list[Tracking]:
    """One for each tracker that the options ask for."""
    known = (options.tensorboard, "TensorBoard", Events), (options.wandb, "W&B", WandbRun)
    return [Tracking(name, start, folder) for is_wanted, name, start in known if is_wanted]
