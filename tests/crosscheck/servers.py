"""Waiting for a server that a test has started."""

import time
from contextlib import suppress


def wait_until(is_ready, process, log):
    """Ask until the server listens and `is_ready`. If it ends first, fail with its log's end."""
    while True:
        with suppress(ConnectionError):
            if is_ready():
                return
        assert process.poll() is None, log.read_text(errors="replace")[-2000:]
        time.sleep(0.02)
