"""FP8's rounding: of the matmuls' factors in the oracle's whole models, and of an op's results."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gradgate.oracle.blocks.modules import Modules
from gradgate.oracle.ops.fp8 import dequantize, quantize
from gradgate.oracle.ops.hooks import Substitutes
from gradgate.oracle.ops.linear import linear_forward, matmul
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.fp8 import BLOCK, E4M3, LARGEST, LEAST_AMAX


def in_blocks(x: Array, tiled: bool = False) -> Array:
    """The matrix as FP8 holds it."""
    return dequantize(quantize(x, tiled))[:, : x.shape[1]].astype(x.dtype)


def in_tiles(x: Array) -> Array:
    return in_blocks(x, tiled=True)


def decoded_with_slack(codes: Array, scales: Array, is_whole: bool) -> tuple[Array, Array]:
    """Each code's value, and how far from it the number may lie that was rounded to it.

    `scales` has the shape of `codes`. Where rows are whole, a block whose scale wastes E4M3's
    range gets no slack.
    """
    values = codes.view(E4M3).astype(np.float64)
    half_units = np.ldexp(1.0, np.frexp(np.abs(values).clip(min=2.0**-6))[1] - 5)
    if is_whole:
        largest = np.abs(values).reshape(len(values), -1, BLOCK).max(axis=-1).repeat(BLOCK, axis=1)
        half_units *= (largest == LARGEST) | (scales < 2 * LEAST_AMAX / LARGEST)
    return values * scales, half_units * scales


@dataclass(frozen=True)
class Fp8Rounding:
    """Two roundings of an operand whose rows run along the matmul's sum.

    `tokens` is for one with a row for each token, and `others` for the rest: the weights, and both
    factors of their gradients. The head's forward is rounded only with `logits`.
    """

    tokens: Callable[[Array], Array]
    others: Callable[[Array], Array]
    logits: bool = False

    def substitutes(self) -> Substitutes:
        return {Modules.matrix_forward: self._forward, Modules.matrix_backward: self._backward}

    def _forward(self, m: Modules, name: str, x: Array) -> Array:
        if name == m.config.head and not self.logits:
            return linear_forward(x, m.weights[name])
        return self._project(x, m.weights[name])

    def _backward(self, m: Modules, name: str, dy: Array, x: Array) -> Array:
        if name in m.trainable:
            left, right = (self.others(a.reshape(-1, a.shape[-1]).T) for a in (dy, x))
            m.add_grad(name, matmul(left, right.T))
        return self._project(dy, m.weights[name].T)

    def _project(self, x: Array, weight: Array) -> Array:
        rounded = self.tokens(x.reshape(-1, x.shape[-1])).reshape(x.shape)
        return linear_forward(rounded, self.others(weight))
