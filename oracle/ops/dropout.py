"""Dropout with a counter-based mask, which oracle/spec/dropout.py defines."""

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.dropout import CHANNELS, LEVELS

MULTIPLIERS, KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
WORD = 0xFFFFFFFF


def philox(*counter: Array | int) -> list[Array]:
    """Philox4x32-10 of Salmon et al. (2011), with a key of 0: four 32-bit words -> four others."""
    words: list[Array] = [np.asarray(x).astype(np.uint32).astype(np.uint64) for x in counter]
    for turn in range(10):
        first, second = MULTIPLIERS[0] * words[0], MULTIPLIERS[1] * words[2]
        key = [turn * step & WORD for step in KEY_STEPS]
        high = second >> 32 ^ words[1] ^ key[0], first >> 32 ^ words[3] ^ key[1]
        words = [high[0], second & WORD, high[1], first & WORD]
    return words


def dropout_mask(keys: Array, C: int, threshold: int, stream: int) -> Array:
    """keys (...) -> whether each channel is kept (..., C)."""
    words = philox(np.arange(-(-C // CHANNELS)), keys[..., None], stream, 0)
    halves = np.stack([half for word in words for half in (word % LEVELS, word // LEVELS)], -1)
    return halves.reshape(*keys.shape, -1)[..., :C] >= threshold


def dropout_forward(x: Array, keys: Array, threshold: int, stream: int) -> Array:
    """x (..., C), keys (...) -> y (..., C), whose expected value is x."""
    return dropout_mask(keys, x.shape[-1], threshold, stream) * x / (1 - threshold / LEVELS)


def dropout_backward(dy: Array, keys: Array, threshold: int, stream: int) -> Array:
    return dropout_forward(dy, keys, threshold, stream)
