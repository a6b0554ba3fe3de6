"""Rotary positions: channels i and i + N/2 of a head turn together, by an angle per position."""

import math

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.rope import Rope


def rope_forward(x: Array, cos: Array, sin: Array) -> Array:
    """x (..., H, N), cos and sin (..., N/2) -> y (..., H, N)."""
    cos, sin = (table[..., None, :].astype(x.dtype) for table in (cos, sin))
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def rope_backward(dy: Array, cos: Array, sin: Array) -> Array:
    """-> dx. A rotation's transpose turns the other way."""
    return rope_forward(dy, cos, -sin)


def rope_tables(positions: Array, rope: Rope, N: int) -> tuple[Array, Array]:
    """positions (...) -> cos, sin (..., N/2) in float64, times the attention factor."""
    angles = positions[..., None] * rope_frequencies(rope, N)
    return rope.attention_factor * np.cos(angles), rope.attention_factor * np.sin(angles)


def rope_frequencies(rope: Rope, N: int) -> Array:
    """-> radians per token (N/2,): a blend of the plain frequency and the one slowed fully."""
    plain = rope.theta ** (-np.arange(0, N, 2) / N)
    slowed: Array | float
    match rope.kind:
        case "default":
            slowed = 0.0
        case "linear":
            slowed = 1.0
        case "llama3":
            turns = plain * rope.original_length / math.tau
            slowed = np.interp(turns, [rope.few_turns, rope.many_turns], [1, 0])
        case "yarn":
            slowed = _yarn_ramp(rope, N)
    return (1 - slowed) * plain + slowed * plain / rope.factor


def _yarn_ramp(rope: Rope, N: int) -> Array:
    """How far YaRN slows each frequency: a ramp like llama3's, but linear in the channel."""

    def channel_with(turns: float) -> float:
        return N / 2 * math.log(rope.original_length / (math.tau * turns), rope.theta)

    start, end = channel_with(rope.many_turns), channel_with(rope.few_turns)
    if rope.truncate:
        start, end = math.floor(start), math.ceil(end)
    # As in transformers, the end may lie past the last of the N/2 frequencies, up to N - 1.
    start, end = max(start, 0), min(end, N - 1)
    return np.clip((np.arange(N // 2) - start) / (end - start or 0.001), 0, 1)
