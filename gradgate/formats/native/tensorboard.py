"""A run's metrics as TensorBoard's events."""

import time
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gradgate.files import trying_to
from gradgate.formats.native.run_folder import TENSORBOARD
from gradgate.oracle.spec.errors import GradgateError

FLUSH_S = 5
_TAGS = {
    "loss": "loss/training",
    "held_out_loss": "loss/held_out",
    "lr": "lr",
    "grad_norm": "grad_norm",
    "tokens_per_s": "tokens_per_s",
}


def check_tensorboard() -> None:
    if not find_spec("tensorboardX"):
        raise GradgateError(
            "--tensorboard needs tensorboardX: install gradgate's extra tensorboard."
        )


class Events:
    """A writer of one event file, which replaces the `run`'s older ones.

    Those may lack steps that were saved, and hold others that are about to be taken again.
    """

    def __init__(self, run: Path) -> None:
        # SummaryWriter writes in a thread, whose death on a full disk would block the run.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        folder = run / TENSORBOARD
        self._event, self._writing, self._flushed = Event, f"write to {folder}", 0.0
        with trying_to(self._writing):
            folder.mkdir(exist_ok=True)
            for path in folder.glob("events.out.tfevents.*"):
                path.unlink()
            self._writer = EventsWriter(str(folder.absolute() / "events"))
            # A TensorBoard that is already running drops what it has read at this.
            self._writer.write_event(Event(step=0, session_log=SessionLog(status=SessionLog.START)))

    def add(self, metrics: Mapping[str, Any]) -> None:
        event = self._event(step=metrics["step"], wall_time=time.time())
        for key, tag in _TAGS.items():
            if metrics.get(key) is not None:
                event.summary.value.add(tag=tag, simple_value=metrics[key])
        with trying_to(self._writing):
            self._writer.write_event(event)
            if time.monotonic() - self._flushed > FLUSH_S:
                self._writer.flush()
                self._flushed = time.monotonic()

    def close(self, failed: bool) -> None:
        with trying_to(self._writing):
            self._writer.close()
