"""Draws the inputs of an op about which nothing is known but their shapes and ranges."""

from collections.abc import Mapping

import numpy as np
from numpy.random import Generator

from gradgate.oracle.spec.arrays import Array
from gradgate.parity.check.dtypes import Dtype, is_half
from gradgate.parity.check.op import TINY, Case
from gradgate.parity.check.own.inputs import Input, lengths

OUTLIERS, ZEROS, OFFSET = "huge outliers", "zeros", "large mean"
SPREAD = "{} up to ±100"  # where gates saturate and exp overflows


def hard_values(inputs: Mapping[str, Input], centred: bool) -> list[str]:
    """Return the kinds of hard values. An input with a declared range keeps to it in all.

    Only an op that is `centred`, as softmax is, gets a large mean. Any other might just saturate.
    """
    free = _free(inputs)
    return [*map(SPREAD.format, free), OUTLIERS, TINY, ZEROS, *[OFFSET] * centred] if free else []


def draw_inputs(
    inputs: Mapping[str, Input], case: Case, rng: Generator, dtype: Dtype
) -> dict[str, Array]:
    """Draw the inputs. Large values stand among plain ones, so that not all gradients vanish."""
    drawn = {name: _plain(declared, case, rng) for name, declared in inputs.items()}
    for place, name in enumerate(_free(inputs)):
        x = drawn[name]
        if case.values == SPREAD.format(name):
            x[...] = np.clip(x * 2 ** rng.uniform(0, 6, x.shape), -100, 100)
        elif case.values == ZEROS:
            x *= rng.random(x.shape) > 0.2
            if x.ndim > 1:
                x[rng.random(x.shape[:-1]) < 0.2] = 0
        elif case.values == OUTLIERS and place == 0:
            x[rng.random(x.shape) < 1 / 64] *= 2**5 if dtype == np.float16 else 2**10
        elif case.values == TINY and place == 0:  # with a variance near a norm's eps
            x /= 2**10
        elif case.values == OFFSET and place == 0:
            x += 8 if is_half(dtype) else 300  # where a one-pass variance fails in float32
    return drawn


def _free(inputs: Mapping[str, Input]) -> list[str]:
    return [name for name, declared in inputs.items() if not (declared.below or declared.within)]


def _plain(declared: Input, case: Case, rng: Generator) -> Array:
    shape = lengths(declared.shape, case.sizes)
    if declared.below:
        (end,) = lengths((declared.below,), case.sizes)
        indices = rng.integers(end, size=shape)
        indices.flat[0], indices.flat[-1] = 0, end - 1
        return indices
    if declared.within:
        return rng.uniform(*declared.within, shape)
    x = rng.standard_normal(shape)
    if x.ndim > 1:  # or every row's variance would round alike
        x *= 2 ** rng.uniform(-1, 0.5, (*shape[:-1], 1))
    return x
