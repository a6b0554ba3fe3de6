"""The picture of a run's loss. `python -m gradgate.training.saving.curve FOLDER` draws it."""

import math
import os
import subprocess
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np

from gradgate.files import atomic_write
from gradgate.formats.native.metrics import read_metrics
from gradgate.formats.native.run_folder import CURVE, METRICS
from gradgate.oracle.spec.arrays import Array

REDRAW_S = 60
MOST_POINTS = 200  # of the line of means
_BLUE, _ORANGE = "#2a6fb0", "#d9730d"


class Curve:
    """Keeps `loss.png` up to date. During the steps another process draws, so none waits."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._started = folder, time.monotonic()
        self._due = self._started + REDRAW_S
        self._painter: subprocess.Popen[bytes] | None = None

    def refresh(self) -> None:
        """Redraw if it is due: once a minute, and less often as the history grows long."""
        now = time.monotonic()
        if now < self._due or (self._painter and self._painter.poll() is None):
            return
        self._due = now + np.clip((now - self._started) / 100, REDRAW_S, 10 * REDRAW_S)
        with suppress(OSError):  # `finish` says what is wrong
            self._painter = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, self._folder],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )

    def finish(self) -> None:
        try:
            if self._painter:
                self._painter.wait()  # or its picture could replace this one
            draw(self._folder)
        except Exception as error:  # a picture is not worth a run
            warnings.warn(f"The loss curve was not drawn: {error}", stacklevel=2)


def draw(folder: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(8, 4.5), dpi=120, layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss, nats per token")
    (steps, losses), (scored, held_out) = _series(folder / METRICS)
    if steps.size:
        span = math.ceil(steps.size / MOST_POINTS)
        starts = np.arange(0, steps.size, span)
        sizes = np.diff(starts, append=steps.size)
        x, mean = (np.add.reduceat(values, starts) / sizes for values in (steps, losses))
        low, high = (extreme.reduceat(losses, starts) for extreme in (np.minimum, np.maximum))
        label = "training" if span == 1 else f"training: mean and range of {span:,} steps"
        axes.fill_between(x, low, high, color=_BLUE, alpha=0.2, linewidth=0)
        axes.plot(x, mean, "." if x.size == 1 else "-", color=_BLUE, linewidth=1.2, label=label)
    if scored.size:
        best = held_out.argmin()
        label = f"held out: lowest {held_out[best]:.4f} at step {scored[best]:,.0f}"
        marker = "o" if scored.size <= 50 else ""
        axes.plot(scored, held_out, color=_ORANGE, marker=marker, markersize=4, label=label)
    if axes.lines:
        axes.legend(frameon=False)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    with atomic_write(folder / CURVE) as file:
        figure.savefig(file, format="png")


def _series(path: Path) -> list[Array]:
    """Steps and losses (2,n): those of training, then the held-out ones."""
    found: dict[str, list[tuple[int, float]]] = {"loss": [], "held_out_loss": []}
    for row in read_metrics(path):
        for key, points in found.items():
            if row.get(key) is not None and (key != "loss" or row.get("tokens")):
                points.append((row["step"], row[key]))
    return [np.array(points, float).reshape(-1, 2).T for points in found.values()]


if __name__ == "__main__":
    draw(Path(sys.argv[1]))
