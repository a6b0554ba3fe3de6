"""A short causal convolution, for each channel by itself and within each document."""

import numpy as np

from gradgate.oracle.spec.arrays import Array


def short_conv_forward(x: Array, weight: Array, positions: Array) -> Array:
    """x (B,T,C), weight (C,1,taps), positions (B,T) -> y (B,T,C). The last tap is x's own."""
    taps = weight[:, 0, ::-1].T
    return np.add.reduce([tap * _earlier(x, back, positions) for back, tap in enumerate(taps)])


def short_conv_backward(
    dy: Array, x: Array, weight: Array, positions: Array
) -> tuple[Array, Array]:
    """-> dx, dweight."""
    dx, dweight = np.zeros_like(x), np.empty_like(weight)
    for back in range(weight.shape[-1]):
        dearlier = dy * weight[:, 0, -1 - back] * (positions >= back)[..., None]
        dx += np.roll(dearlier, -back, axis=1)
        dweight[:, 0, -1 - back] = (dy * _earlier(x, back, positions)).sum(axis=(0, 1))
    return dx, dweight


def _earlier(x: Array, back: int, positions: Array) -> Array:
    """The token so far back, or zero where that lies before the document's start."""
    return np.where((positions >= back)[..., None], np.roll(x, back, axis=1), 0)
