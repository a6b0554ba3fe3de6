"""How a matrix is stored in 4 bits: bitsandbytes' NF4 layout and its two tables of values."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gradgate.oracle.spec.arrays import Array

BLOCK = 64  # weights that share a scale, along the flattened matrix
NEST = 256  # scales that share a second scale, with double quantisation

# Quantiles of the normal distribution, scaled to [-1, 1], with an exact zero.
_NEGATIVE = (-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036)
_POSITIVE = (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1)
NF4_VALUES = np.array([*_NEGATIVE, 0, *_POSITIVE], np.float32)


def _nested_values() -> Array:
    """Seven decades up to 1, each with twice the entries of the one below, in both signs.

    The steps are rounded as PyTorch's float32 linspace rounds them, to get the same bits.
    """
    decades, tenth = [], np.float32(0.1)
    for decade in range(7):
        parts, i = 2**decade, np.arange(2**decade + 1)
        step = float((1 - tenth) / parts)
        edges = np.where(2 * i < parts, float(tenth) + i * step, 1 - (parts - i) * step)
        edges = edges.astype(np.float32)
        decades.append(np.float32(10.0 ** (decade - 6)) * ((edges[:-1] + edges[1:]) / 2))
    positive = np.concatenate(decades)
    return np.concatenate([-positive[::-1], [0], positive, [1]]).astype(np.float32)


NESTED_VALUES = _nested_values()


@dataclass(frozen=True)
class NestedScales:
    """Scale b is values[codes[b]] · absmax[b // NEST] + offset, each step rounded to float32."""

    codes: Array  # uint8 (blocks,)
    absmax: Array  # float32 (ceil(blocks / NEST),)
    offset: float
    values: Array  # float32 (256,); NESTED_VALUES unless a file brings its own


@dataclass(frozen=True)
class Nf4:
    """Weight i of the flattened matrix is NF4_VALUES[nibble i] · scale i // BLOCK, in float32."""

    shape: tuple[int, ...]
    packed: Array  # uint8 (ceil(size / 2),), the first of two weights in the high nibble
    scales: Array | NestedScales  # float32 (blocks,): each block's largest magnitude


# What an engine is made from. The mapping may read a tensor only when asked, so take each once.
# An engine quantises what its config says, unless it arrives as `Nf4`.
StoredWeights = Mapping[str, Array | Nf4]
