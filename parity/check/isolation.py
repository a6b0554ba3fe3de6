"""Runs a check in a worker process, so that a crash or a hang fails only the case it is in."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from multiprocessing.connection import Connection
from threading import Thread
from typing import Any

from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.check.calling import CRASHED, FORWARD, HUNG
from gradgate.parity.check.outcome import Outcome, failure
from gradgate.parity.check.report import CheckReport
from gradgate.parity.check.run import Checker

MOST_HANGS = 3  # in a row, since each costs the whole timeout
LONGEST = 2e6  # seconds that the operating system can wait
GRACE = 10  # seconds for a worker to end by itself


class WorkerError(Exception):
    """The worker crashed or hung in `phase`."""

    def __init__(self, phase: str, what: str) -> None:
        super().__init__(what)
        self.phase = phase


def run_isolated(
    prepare: Callable[[], Checker], timeout: float, warn: Callable[[str], None]
) -> CheckReport:
    """Run the check that `prepare` makes, which is pickled. A pass may take `timeout` seconds."""
    outcomes: list[Outcome] = []
    while True:
        with closing(_messages(prepare, outcomes, timeout)) as messages:
            try:
                report, cases = next(messages)
            except WorkerError as error:
                raise GradgateError(f"Loading the kernel {error}.") from None
            try:
                for outcome in messages:
                    outcomes.append(outcome)
            except WorkerError as error:
                if len(outcomes) < len(cases):
                    case = cases[len(outcomes)]
                    outcomes.append(Outcome(case, [failure(error.phase, str(error))]))
                    warn(f"{case.name}: the {error.phase} pass {error}.")
        left = len(cases) - len(outcomes)
        hangs = [x for x in outcomes[-MOST_HANGS:] if x.checks and HUNG in x.checks[0].detail]
        if left and len(hangs) == MOST_HANGS:
            outcomes[-1].notes.append(
                f"After {MOST_HANGS} hangs in a row, {left} cases did not run."
            )
        elif left:
            continue
        return replace(report, outcomes=outcomes)


def _messages(prepare: Callable[[], Checker], earlier: list[Outcome], timeout: float) -> Any:
    """Start a worker, and yield an empty report with the cases, and then each outcome."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(prepare, earlier, sender))
    worker.start()
    sender.close()
    try:
        yield from _receive(receiver, worker, timeout)
    finally:
        worker.kill()
        worker.join()
        receiver.close()


def _receive(receiver: Connection, worker: Any, timeout: float) -> Iterator[Any]:
    phase, running = FORWARD, False
    while True:
        if not receiver.poll(min(timeout, LONGEST) if running else None):
            raise WorkerError(phase, f"{HUNG} within {timeout:g} s")
        try:
            message = receiver.recv()
        except (EOFError, OSError):
            worker.join(GRACE)
            code = worker.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise WorkerError(phase, f"{CRASHED} ({cause})") from None
        if message is None:
            worker.join(GRACE)
            return
        if isinstance(message, Exception):
            raise message
        if isinstance(message, str):
            phase, running = message or phase, bool(message)
        else:
            yield message


def _work(prepare: Callable[[], Checker], earlier: list[Outcome], sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command ends its worker itself
    Thread(target=_end_with_the_command, daemon=True).start()
    try:
        checker = prepare()
        sender.send((checker.report([]), checker.cases))
        checker = replace(checker, call=replace(checker.call, announce=sender.send))
        for outcome in checker.outcomes(earlier):
            sender.send(outcome)
    except (GradgateError, MemoryError) as error:
        sender.send(error if isinstance(error, GradgateError) else MemoryError())
    except Exception:  # which is no fault of the kernel's
        sender.send(RuntimeError(traceback.format_exc()))
    sender.send(None)


def _end_with_the_command() -> None:
    """Leave no hung kernel behind if the command is killed."""
    if command := multiprocessing.parent_process():
        command.join()
        os._exit(1)
