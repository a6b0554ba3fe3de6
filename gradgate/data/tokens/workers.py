"""A parallel `map` over worker processes that keeps the order of the jobs."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import chain, islice
from typing import TypeVar

from gradgate.data.process import Process
from gradgate.oracle.spec.errors import GradgateError

ALONE = 8  # jobs that are done before any worker is started
MOST = 16  # workers; one reader cannot feed more

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")


def in_order(function: Callable[[_Job], _Result], jobs: Iterable[_Job]) -> Iterator[_Result]:
    """Yield what `map` would, and raise the same first error. A worker holds one job at a time."""
    jobs, count = iter(jobs), min(cores(), MOST)
    yield from map(function, islice(jobs, ALONE if count > 1 else None))
    rest = _or_error(jobs)
    first = list(islice(rest, count))
    with ExitStack() as stack:
        idle = [stack.enter_context(closing(Process("tokenising"))) for _ in first]
        for worker in idle:
            worker.send(function)
        busy: deque[Process] = deque()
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
    """The number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
