"""Calls a function in a process of its own, since a mutant may overwrite anything in it."""

import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from gradgate.oracle.spec.errors import GradgateError

Result = TypeVar("Result")

CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE}


class CrashError(GradgateError):
    """The process died of a fault of its own."""


def isolated(function: Callable[..., Result], *arguments: Any) -> Result:
    """Returns the function's result, or raises what it raised."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # and so the whole gate, once for all processes
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(sender, function, arguments), daemon=True)
    with receiver:
        with sender:
            process.start()
        try:
            answer = receiver.recv()
        except EOFError:
            process.join()
            error = CrashError if -(process.exitcode or 0) in CRASHES else GradgateError
            raise error(f"A worker ended with status {process.exitcode}.") from None
    process.join()
    if isinstance(answer, BaseException):
        raise answer
    return answer


def _answer(sender: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    try:
        sender.send(function(*arguments))
    except (Exception, KeyboardInterrupt) as error:
        sender.send(error)
