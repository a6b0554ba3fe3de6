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


@contextmanager
def rounded_products(rounding: Rounding) -> Iterator[None]:
    """Inside, `product` rounds both operands and its result."""
    token = _rounding.set(rounding)
    try:
        yield
    finally:
        _rounding.reset(token)


def product(a: Array, b: Array) -> Array:
    """a @ b."""
    rounding = _rounding.get()
    return rounding(rounding(a) @ rounding(b))
