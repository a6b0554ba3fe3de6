"""Chooses the entries that are checked of an op that is too large for the oracle.

A reference labels the axes along which its op is independent. Only those are sampled, so every
checked entry is computed over the whole of its reduced axes.

    S    scattered entries       B   rows of the batch        H    groups of heads
    SS   S in each half          BT  all their tokens         H1   each query head in them
    _    all of the axis         Bt  some of their tokens     HN   all those heads' channels
    K    all, each compared by itself                         GN   their shared head's channels
    QKV  all, and q, k and v each compared by itself          3HN  HN, GN and GN: attention's qkv
    F    some of FP8's blocks    F1  those blocks' scales     2GH  GN, GN and HN: the delta rule's

A group is the heads that share another, such as query heads their keys and values, and
without sharing it is one head.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.fp8 import BLOCK
from gradgate.oracle.spec.layers import HEAD_SIZE

SCATTERED = 64

# The kinds of entries that a sample picks among: it keeps a row's tokens together, or does not.
WHOLE_ROWS, SOME_TOKENS = "SBHF", "SBHFt"

# What is picked among, and their number: entries, batch rows, groups of heads, blocks or tokens.
Choice = tuple[str, int]


class HeadLayout(NamedTuple):
    """An op's batch size, head size, and number of query heads for each key/value head."""

    batch: int = 1
    N: int = HEAD_SIZE
    group: int = 1

    def heads_of(self, qkv: Array) -> list[Array]:
        """Split qkv (..., (H + 2G) N) into q (..., H, N), k and v (..., G, N)."""
        heads = qkv.reshape(*qkv.shape[:-1], -1, self.N)
        G = heads.shape[-2] // (self.group + 2)
        return np.split(heads, [-2 * G, -G], axis=-2)


@dataclass(frozen=True)
class Sample:
    """The entries that are checked of one call. Axes of equal length agree, so tensors do.

    It picks among the `kinds` S, B, H, F and t, and takes all of the others. Besides what the
    `seed` picks it has the `notable` entries, or where there are none, the last.
    """

    geometry: HeadLayout
    kinds: str = ""
    seed: int = 0
    notable: Mapping[Choice, Sequence[int]] = field(default_factory=dict)

    def indices(self, shape: tuple[int, ...], labels: Sequence[str]) -> list[Array]:
        """The indices that are kept, for each axis of a tensor."""
        return [self._axis(x, n) for x, n in zip(labels or "_" * len(shape), shape, strict=True)]

    def pick(self, kind: str, count: int) -> Array:
        if kind not in self.kinds:
            return np.arange(count)
        # Of many short rows it takes several, to see rounding's whole range.
        drawn = {"H": 1, "F": 1, "B": 1 + count // 1024, "t": SCATTERED // 2}.get(kind, SCATTERED)
        notable = self.notable.get((kind, count))
        if not notable:
            return np.append(_drawn(count - 1, drawn, self.seed), count - 1)
        has_enough = kind in "BH" and len(notable) > drawn
        return (
            np.array(notable)
            if has_enough
            else np.union1d(_drawn(count, drawn, self.seed), notable)
        )

    def choices_for(self, label: str, length: int, index: int) -> dict[Choice, int]:
        """What must be picked for an axis to keep this index."""
        batch, N, group = self.geometry
        match label:
            case "S" | "B" | "H":
                return {(label, length): index}
            case "F":
                return {("F", math.ceil(length / BLOCK)): index // BLOCK}
            case "SS":
                return {("S", length // 2): index % (length // 2)}
            case "BT" | "Bt":
                T = length // batch
                return {("B", batch): index // T, ("t", T): index % T}
            case "H1" | "HN" | "GN":
                size = {"H1": group, "HN": group * N, "GN": N}[label]
                return {("H", length // size): index // size}
            case "3HN":
                G, head = length // ((group + 2) * N), index // N
                return {("H", G): head // group if head < group * G else head % G}
            case "2GH":
                G, head = length // ((group + 2) * N), index // N
                return {("H", G): head % G if head < 2 * G else (head - 2 * G) // group}
        return {}

    def _axis(self, label: str, length: int) -> Array:
        batch, N, group = self.geometry
        match label:
            case "S" | "B" | "H":
                return self.pick(label, length)
            case "F1":
                return self.pick("F", length)
            case "F":
                whole = _spans(self.pick("F", math.ceil(length / BLOCK)), BLOCK)
                return whole[whole < length]
            case "SS":
                return _spans(np.arange(2), length // 2, self.pick("S", length // 2))
            case "BT" | "Bt":
                T = length // batch
                return _spans(self.pick("B", batch), T, self.pick(label[1], T))
            case "H1" | "HN" | "GN":
                size = {"H1": group, "HN": group * N, "GN": N}[label]
                return _spans(self.pick("H", length // size), size)
            case "3HN":
                G = length // ((group + 2) * N)
                shared = self.pick("H", G)
                heads = _spans(shared, group), group * G + shared, (group + 1) * G + shared
                return _spans(np.concatenate(heads), N)
            case "2GH":
                G = length // ((group + 2) * N)
                shared = self.pick("H", G)
                return _spans(
                    np.concatenate([shared, G + shared, 2 * G + _spans(shared, group)]), N
                )
        return np.arange(length)


def parts(
    name: str, array: Array, labels: list[str], geometry: HeadLayout
) -> Iterator[tuple[str, Array]]:
    """Split a stacked result into named parts, so that a large part cannot hide a small one."""
    if labels[:1] == ["K"]:
        yield from ((f"{name}[{i}]", np.asarray(part)) for i, part in enumerate(array))
    elif labels[-1:] in (["3HN"], ["QKV"]):
        yield from zip((f"{name}.{c}" for c in "qkv"), geometry.heads_of(array), strict=True)
    else:
        yield name, array


@lru_cache(maxsize=256)
def _drawn(count: int, size: int, seed: int) -> Array:
    rng = np.random.default_rng([count, seed])
    return np.sort(rng.choice(count, min(size, count), replace=False))


def _spans(numbers: Array, size: int, within: Array | None = None) -> Array:
    """The indices in these spans of `size`: all, or those that are `within` each."""
    return (numbers[:, None] * size + (np.arange(size) if within is None else within)).ravel()
