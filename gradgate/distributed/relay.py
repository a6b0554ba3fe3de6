"""Keeping mpirun alive when its terminal, or whatever reads its output, goes away.

It would end all ranks at once, before they could save.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_COPY_THEN_DISCARD = "cat; exec cat >/dev/null"


@contextmanager
def outliving_the_output() -> Iterator[None]:
    """Ignore SIGHUP, and relay the output through pipes that never break, for an `exec`."""
    with ExitStack() as undo:
        undo.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_IGN))
        for descriptor in (
            stream.fileno() for stream in (sys.__stdout__, sys.__stderr__) if stream
        ):
            undo.callback(os.close, original := os.dup(descriptor))
            relay = subprocess.Popen(
                ["/bin/sh", "-c", _COPY_THEN_DISCARD],
                stdin=subprocess.PIPE,
                stdout=original,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # out of Ctrl-C's reach
            )
            pipe = undo.enter_context(relay).stdin
            assert pipe
            os.dup2(pipe.fileno(), descriptor)
            undo.callback(os.dup2, original, descriptor)
        yield
