"""Rounding as a low-precision machine would, in references and in the oracle's whole models."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gradgate.oracle import model
from gradgate.oracle.ops import attention, linear, low_rank, scale, state
from gradgate.oracle.ops.hooks import Substitutes, substituted
from gradgate.oracle.spec.arrays import Array

Rounding = Callable[[Array], Array]


def exact(x: Array) -> Array:
    return x


def shifted_rounding(bits: int, shift: float) -> Rounding:
    """Rounds to `bits` significant bits, with no overflow or underflow.

    The grid is moved by `shift`, from 0 to 1, which redraws every error.
    """

    def rounded(x: Array) -> Array:
        fraction, exponent = np.frexp(x.astype(np.float64) * 2**shift)
        nearest = np.ldexp(np.round(np.ldexp(fraction, bits)), exponent - bits) / 2**shift
        return nearest.astype(x.dtype)

    return rounded


def rounded_like_kernels(
    rounding: Rounding, further: Substitutes | None = None
) -> AbstractContextManager[None]:
    """Within this block, the oracle rounds its matmuls and whatever else the kernels do."""

    def matmul(a: Array, b: Array) -> Array:
        return rounding(rounding(a) @ rounding(b))

    def attention_backward(dy: Array, p: Array, q: Array, k: Array, v: Array) -> list[Array]:
        """A fused kernel has no p at hand for Σ p dp, and takes dy · y with the stored y."""
        dy, q, k, v = (x.swapaxes(1, 2) for x in (dy, q, k, v))
        dp, delta = matmul(dy, v.mT), (dy * matmul(p, v)).sum(axis=-1, keepdims=True)
        dscores = p * (dp - delta) * q.shape[-1] ** -0.5
        return [matmul(a, b).swapaxes(1, 2) for a, b in ((dscores, k), (dscores.mT, q), (p.mT, dy))]

    def low_rank_backward(dy: Array, hidden: Array, *others: Any) -> Any:
        """The activation's slope comes from its stored result, which near ±1 says little of it."""
        return inspect.unwrap(low_rank.low_rank_backward)(dy, rounding(hidden), *others)

    def stored(function: Callable[..., Array]) -> Callable[..., Array]:
        return lambda *args, **kwargs: rounding(inspect.unwrap(function)(*args, **kwargs))

    substitutes: Substitutes = {
        linear.matmul: matmul,
        attention.attention_backward: attention_backward,
        low_rank.low_rank_backward: low_rank_backward,
        state.read_state: lambda S, x: matmul(S, x[..., None])[..., 0],
        **{residual: stored(residual) for residual in (model.embed, scale.scale_forward)},
    }
    return substituted({**substitutes, **(further or {})})
