"""A function over many jobs, on all cores.

A worker is a new interpreter that reads pickles from a pipe, so it ends when its parent does,
however that ends. multiprocessing's pools would fork a process with threads or import the user's
script again, and their workers wait for ever after a kill.
"""

import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain, islice
from typing import Any, TypeVar

from gradgate.files import trying_to
from gradgate.oracle.spec.errors import GradgateError

ALONE = 8  # jobs that are done before any worker is started
MOST = 16  # workers; one reader cannot feed more

_ONE_THREAD = {
    "OPENBLAS_NUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")


def in_order(function: Callable[[_Job], _Result], jobs: Iterable[_Job]) -> Iterator[_Result]:
    """Like `map`, also in which error it raises. A worker holds one job at a time."""
    jobs, count = iter(jobs), min(cores(), MOST)
    yield from map(function, islice(jobs, ALONE if count > 1 else None))
    rest = _or_error(jobs)
    first = list(islice(rest, count))
    with ExitStack() as stack:
        with trying_to("start a tokenising process"):
            idle = [stack.enter_context(_Worker()) for _ in first]
        for worker in idle:
            worker.send(function)
        busy: deque[_Worker] = deque()
        for job in chain(first, rest):
            if isinstance(job, GradgateError):
                yield from (worker.receive() for worker in busy)  # an earlier job may fail too
                raise job
            done = [] if idle else [busy[0].receive()]
            busy.append(idle.pop() if idle else busy.popleft())
            busy[-1].send(job)
            yield from done
        yield from (worker.receive() for worker in busy)


def _or_error(jobs: Iterator[_Job]) -> Iterator[_Job | GradgateError]:
    try:
        yield from jobs
    except GradgateError as error:
        yield error


def cores() -> int:
    """Those that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class _Worker:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,  # Ctrl-C is for the parent
        )

    def __enter__(self) -> "_Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        with suppress(BrokenPipeError), self._process:
            pass

    def send(self, value: object) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # `receive` will say so
            pickle.dump(value, self._process.stdin)
            self._process.stdin.flush()

    def receive(self) -> Any:
        assert self._process.stdout
        try:
            result = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise GradgateError(
                f"A tokenising process ended with status {self._process.wait()}; if memory ran "
                "out, use fewer cores, as with taskset."
            ) from None
        if isinstance(result, Exception):
            raise result
        return result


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
