"""Lets a caller put its own function in place of one of the oracle's, for a while."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
Substitutes = Mapping[Callable[..., Any], Callable[..., Any]]

_substitutes: ContextVar[Substitutes | None] = ContextVar("substitutes", default=None)


def replaceable(function: Callable[P, R]) -> Callable[P, R]:
    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return (_substitutes.get() or {}).get(call, function)(*args, **kwargs)

    return call


@contextmanager
def substituted(substitutes: Substitutes) -> Iterator[None]:
    """Within this block and thread, each `replaceable` key runs its value instead."""
    token = _substitutes.set(substitutes)
    try:
        yield
    finally:
        _substitutes.reset(token)
