"""Rotary positions: channels i and i + R/2 of a head's first R turn together, by an angle."""

import math

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.rope import Rope


def rope_forward(x: Array, cos: Array, sin: Array) -> Array:
    """x (..., H, N), cos and sin (..., R/2) -> y (..., H, N)."""
    cos, sin = (table[..., None, :].astype(x.dtype) for table in (cos, sin))
    first, second, rest = np.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def rope_backward(dy: Array, cos: Array, sin: Array) -> Array:
    """-> dx. A rotation's transpose turns the other way."""
    return rope_forward(dy, cos, -sin)


def rope_tables(positions: Array, rope: Rope, N: int) -> tuple[Array, Array]:
    """positions (..., T) -> cos, sin (..., T, R/2) in float64, times the attention factor."""
    frequencies = rope_frequencies(rope, N)
    if rope.kind == "longrope":
        is_long = document_lengths(positions)[..., None] > rope.original_length
        frequencies = frequencies / np.where(is_long, rope.long_factors, rope.short_factors)
    angles = positions[..., None] * frequencies
    return rope.attention_factor * np.cos(angles), rope.attention_factor * np.sin(angles)


def query_tables(positions: Array, rope: Rope, N: int) -> tuple[Array, Array]:
    """`rope_tables` for the queries, which may grow with their position."""
    growth = 1 + rope.query_growth * np.log1p(positions[..., None] // rope.original_length)
    cos, sin = rope_tables(positions, rope, N)
    return growth * cos, growth * sin


def document_lengths(positions: Array) -> Array:
    """positions (..., T) -> the length of each token's document."""
    lengths = positions + 1
    for t in reversed(range(positions.shape[-1] - 1)):
        lengths[..., t] = np.where(positions[..., t + 1] > 0, lengths[..., t + 1], lengths[..., t])
    return lengths


def rope_frequencies(rope: Rope, N: int) -> Array:
    """-> radians per token (R/2,): a blend of the plain frequency and the one slowed fully."""
    R = rope.rotated(N)
    plain = rope.theta ** (-np.arange(0, R, 2) / R)
    slowed: Array | float
    match rope.kind:
        case "default" | "longrope":
            slowed = 0.0
        case "linear":
            slowed = 1.0
        case "proportional":
            plain[int(rope.fraction * N // 2) :], slowed = 0, 1.0
        case "llama3":
            turns = plain * rope.original_length / math.tau
            slowed = np.interp(turns, [rope.few_turns, rope.many_turns], [1, 0])
        case "yarn":
            slowed = _yarn_ramp(rope, R)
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
