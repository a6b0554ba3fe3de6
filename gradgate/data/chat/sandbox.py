"""Chat templates, run in a process of their own with limits on its time and memory.

The limits cannot be put on the caller's process, where they would also bind its other threads and
a CUDA context, and where nothing interrupts one long operation.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from gradgate.files import trying_to
from gradgate.formats.row import RowError
from gradgate.oracle.spec.errors import GradgateError

# The limits on one rendering. The last two grow with the size of the template and the conversation.
SECONDS = 10  # on a core
MEMORY = 2**29  # bytes
LONGEST = 2**20  # characters, which the caller has to tokenise
_GROWTH = 32  # for each byte


class Template:
    """A chat template, which is a stranger's program. `origin` names it in messages."""

    def __init__(self, text: str, origin: str, variables: Mapping[str, Any]) -> None:
        self._text, self._variables = text, variables
        _, problem, line = _renderer(os.getpid()).ask(text, None)
        if problem:
            where = f", line {line}" if line else ""
            raise GradgateError(f"{origin}{where}: not a valid template ({problem}).")

    def render(self, variables: Mapping[str, Any]) -> str:
        answer = _renderer(os.getpid()).ask(self._text, {**self._variables, **variables})
        if answer.problem:
            raise RowError(f"the chat template fails on the conversation ({answer.problem})")
        return answer.text.decode()


class _Answer(NamedTuple):
    text: bytes
    problem: str
    line: int | None


class _Renderer:
    """Asks a process that runs jinja.py, and starts another whenever that has ended."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def ask(self, source: str, variables: Mapping[str, Any] | None) -> _Answer:
        job = pickle.dumps((source, variables))
        with self._lock:
            process = self._process = self._process or _started()
            assert process.stdin and process.stdout
            try:
                more = _GROWTH * len(job)
                pickle.dump((job, SECONDS, MEMORY + more, LONGEST + more), process.stdin)
                process.stdin.flush()
                return _Answer(*pickle.load(process.stdout))
            except (BrokenPipeError, EOFError, pickle.UnpicklingError):
                status = process.wait()
                self._stop()
            except BaseException:  # the answer would be taken for the next one
                self._stop()
                raise
        if status < 0 and status == -signal.SIGPROF:
            return _Answer(b"", f"it takes more than {SECONDS} seconds", None)
        raise GradgateError(f"The process that runs the chat template ended with status {status}.")

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            with suppress(BrokenPipeError), process:
                pass


@cache
def _renderer(process_id: int) -> _Renderer:
    """One for each process, since a forked one must not share its parent's pipes."""
    return _Renderer()


def _started() -> "subprocess.Popen[bytes]":
    with trying_to("start a process for the chat template"):
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "gradgate.data.chat.jinja"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C and a hang-up are for the parent
        )
