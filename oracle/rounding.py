"""A switch that makes the oracle round as a low-precision machine would.

The gate uses it to learn how far rounding alone moves a model's gradients.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from oracle.spec.arrays import Array

Rounding = Callable[[Array], Array]


def exact(x: Array) -> Array:
    return x


_rounding: ContextVar[Rounding] = ContextVar("rounding", default=exact)
_of_states: ContextVar[bool] = ContextVar("of_states", default=False)


@contextmanager
def rounded_products(rounding: Rounding, of_states: bool = False) -> Iterator[None]:
    """Inside, `product` rounds both operands and its result. With `of_states`, WKV's do too."""
    tokens = _rounding.set(rounding), _of_states.set(of_states)
    try:
        yield
    finally:
        _rounding.reset(tokens[0])
        _of_states.reset(tokens[1])


def product(a: Array, b: Array) -> Array:
    """a @ b."""
    rounding = _rounding.get()
    return rounding(rounding(a) @ rounding(b))


def state_product(state: Array, x: Array) -> Array:
    """state @ x."""
    return product(state, x) if _of_states.get() else state @ x
