"""A child process that calls one function on each job that it is sent.

The child is a new interpreter that reads pickles from a pipe, so it ends when its parent does,
however that ends. multiprocessing would fork a process with threads or import the user's script
again, and its workers, like loky's, outlive a parent that is killed.
"""

import os
import pickle
import subprocess
import sys
from contextlib import suppress
from typing import Any

from gradgate.files import trying_to
from gradgate.oracle.spec.errors import GradgateError

_ONE_THREAD = {
    "OPENBLAS_NUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


class Process:
    """The parent's handle on a child. Send it the function first, and then one job at a time."""

    def __init__(self, purpose: str) -> None:
        self._name = f"process for {purpose}"
        with trying_to(f"start a {self._name}"):
            self._child: Any = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C and a hang-up are for the parent
            )

    def send(self, value: object) -> None:
        with suppress(BrokenPipeError):  # `receive` reports it
            pickle.dump(value, self._child.stdin)
            self._child.stdin.flush()

    def receive(self) -> Any:
        """Wait for the result of the last job, or raise its error."""
        try:
            result = pickle.load(self._child.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise GradgateError(
                f"A {self._name} ended with status {self._child.wait()}; if memory ran out, use "
                "fewer cores, as with taskset."
            ) from None
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> int:
        """Kill the child unless it has ended, and return its exit status."""
        with suppress(BrokenPipeError), self._child:
            self._child.kill()
        return self._child.returncode


def _serve() -> None:
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing is printed among them
    with suppress(EOFError, pickle.UnpicklingError, BrokenPipeError), results:  # no parent is left
        function = pickle.load(sys.stdin.buffer)
        while True:
            try:
                result = function(pickle.load(sys.stdin.buffer))
            except (GradgateError, MemoryError) as error:
                result = error
            pickle.dump(result, results)
            results.flush()


if __name__ == "__main__":
    _serve()
