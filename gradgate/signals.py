"""Turning Ctrl-C, SIGTERM and SIGHUP into a request that the training loop answers with a save."""

import os
import signal
import threading
import time
from contextlib import suppress
from typing import Any, Self

# `timeout` and other wrappers pass on a signal that the process has had already.
ECHO_S = 0.1
SIGNALLED = 128  # plus the signal's number, as a shell reports it
_SHOW_CURSOR = b"\x1b[?25h\n"  # the progress bar hides it


class Interrupted(KeyboardInterrupt):
    """A signal has stopped a run, which was saved first."""

    def __init__(self, number: int) -> None:
        super().__init__(f"{signal.Signals(number).name} stopped the run, which is saved.")
        self.signal = number


class StopRequest:
    """A context in which the first signal is only noted, and a second gets its usual handler.

    SIGHUP is never a second one, since both the shell and the system send it for one lost terminal.
    Only the main thread receives signals, so in any other this does nothing.
    """

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self.signal: int | None = None
        self._since = 0.0
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # It is ignored in a background job or under nohup. None is a handler outside Python.
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._before[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _receive(self, number: int, _: object) -> None:
        if self.signal is None:
            self.signal, self._since = number, time.monotonic()
            if not self._quiet:
                _write(2, b"Saving after this step. A second signal ends the run at once.\n")
        elif number != signal.SIGHUP and time.monotonic() - self._since > ECHO_S:
            if os.isatty(1):
                _write(1, _SHOW_CURSOR)
            signal.signal(number, self._before[number])
            signal.raise_signal(number)


def _write(descriptor: int, text: bytes) -> None:
    """Write past Python's buffers, which the signal may have caught in the middle of a write."""
    with suppress(OSError):
        os.write(descriptor, text)
