"""Running chat templates in a child process, with limits on its time and memory.

The limits cannot be put on the caller's process, where they would also bind its other threads and
a CUDA context, and where nothing interrupts one long operation.
"""

import atexit
import os
import pickle
import signal
import threading
from collections.abc import Mapping
from functools import cache
from typing import Any

from gradgate.data.chat.jinja import Request, Response, respond
from gradgate.data.process import Process
from gradgate.formats.row import RowError
from gradgate.oracle.spec.errors import GradgateError

# The limits on one rendering. The last two grow with the size of the template and the conversation.
SECONDS = 10  # on a core
MEMORY = 2**29  # bytes
LONGEST = 2**20  # characters, which the caller has to tokenise
_GROWTH = 32  # for each byte


class Template:
    """A chat template, which runs as untrusted code. `origin` names it in messages."""

    def __init__(self, text: str, origin: str, variables: Mapping[str, Any]) -> None:
        self._text, self._variables = text, variables
        _, problem, line = _run(text, None)
        if problem:
            where = f", line {line}" if line else ""
            raise GradgateError(f"{origin}{where}: not a valid template ({problem}).")

    def render(self, variables: Mapping[str, Any]) -> str:
        text, problem, _ = _run(self._text, {**self._variables, **variables})
        if problem:
            raise RowError(f"the chat template fails on the conversation ({problem})")
        return text.decode()


def _run(source: str, variables: Mapping[str, Any] | None) -> Response:
    """Render in the child, which is replaced after any failure to get its response."""
    job = pickle.dumps((source, variables))
    more = _GROWTH * len(job)
    with _lock(os.getpid()):
        child = _child(os.getpid())
        try:
            child.send(Request(job, SECONDS, MEMORY + more, LONGEST + more))
            return child.receive()
        except BaseException:  # Ctrl-C too, or this response would be taken for the next
            _child.cache_clear()
            if (status := child.close()) < 0 and status == -signal.SIGPROF:
                return Response(problem=f"it takes more than {SECONDS} seconds")
            raise


@cache
def _child(parent_id: int) -> Process:
    """The caller's own child. A forked process must share neither this nor the lock."""
    child = Process("the chat template")
    atexit.register(child.close)
    child.send(respond)
    return child


@cache
def _lock(parent_id: int) -> threading.Lock:
    return threading.Lock()
