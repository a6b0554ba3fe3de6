"""A switch that makes the oracle round as a low-precision machine would.

The gate uses it to learn how far rounding alone moves a model's gradients.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gradgate.oracle.spec.arrays import Array

Rounding = Callable[[Array], Array]


def exact(x: Array) -> Array:
    return x


_rounding: ContextVar[Rounding] = ContextVar("rounding", default=exact)
_like_kernels: ContextVar[bool] = ContextVar("like_kernels", default=False)


@contextmanager
def rounded_products(rounding: Rounding, like_kernels: bool = False) -> Iterator[None]:
    """Inside, `product` rounds both operands and its result.

    `like_kernels` adds the other places where fused kernels round, below.
    """
    tokens = _rounding.set(rounding), _like_kernels.set(like_kernels)
    try:
        yield
    finally:
        _rounding.reset(tokens[0])
        _like_kernels.reset(tokens[1])


def product(a: Array, b: Array) -> Array:
    """a @ b."""
    rounding = _rounding.get()
    return rounding(rounding(a) @ rounding(b))


def state_product(state: Array, x: Array) -> Array:
    """WKV's state @ x."""
    return product(state, x) if _like_kernels.get() else state @ x


def stored(x: Array) -> Array:
    """RWKV's residual stream, in which a token shift takes the difference of neighbours."""
    return _rounding.get()(x) if _like_kernels.get() else x


def mean_dp(p: Array, dp: Array, dy: Array, v: Array) -> Array:
    """Attention's Σ p dp. A fused kernel has no p at hand, and takes dy · y with the stored y."""
    terms = dy * product(p, v) if _like_kernels.get() else p * dp
    return terms.sum(axis=-1, keepdims=True)
