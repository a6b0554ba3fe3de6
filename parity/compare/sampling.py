"""Samples the entries that are checked of an op that is too large for the oracle.

A reference labels the axes along which its op is independent. Only those are sampled, so every
checked entry is computed over the whole of its reduced axes. The last entry is always included.

    S    scattered entries            B   rows of the batch     H    heads
    _    all of the axis              BT  all their tokens      HN   all their channels
    K    all, each compared by itself                           3HN  HN in each of q, k and v
    QKV  all, and q, k and v each compared by itself

Where query heads share keys and values, they are sampled by whole groups.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gradgate.gpu.runtimes.base import PIECE, Runtime
from gradgate.gpu.tensor import Tensor
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.layers import HEAD_SIZE

SCATTERED = 64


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


def fetch(runtime: Runtime, tensor: Tensor, labels: list[str], geometry: HeadLayout) -> Array:
    """Download a tensor's sampled entries, a piece at a time."""
    if not labels:
        return runtime.download(tensor)
    rows, *others = (_indices(x, n, geometry) for x, n in zip(labels, tensor.shape, strict=True))
    rows = np.arange(tensor.shape[0]) if rows is None else rows
    height, pieces = max(PIECE // tensor[0].size, 1), []
    for run in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1):
        for first in range(0, run.size, height):
            piece = runtime.download(tensor[int(run[first]) : int(run[-1]) + 1][:height])
            for axis, chosen in enumerate(others, 1):
                piece = piece if chosen is None else piece.take(chosen, axis)
            pieces.append(piece)
    return np.concatenate(pieces)


def kept(shape: tuple[int, ...], labels: list[str], geometry: HeadLayout) -> list[Array]:
    """Return, for each axis, the indices in the whole tensor of the entries that `fetch` takes."""
    picks = [
        _indices(x, n, geometry) for x, n in zip(labels or "_" * len(shape), shape, strict=True)
    ]
    return [np.arange(n) if x is None else x for x, n in zip(picks, shape, strict=True)]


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


def _indices(label: str, length: int, geometry: HeadLayout) -> Array | None:
    batch, N, group = geometry
    match label:
        case "S":
            return _pick(length, SCATTERED)
        case "H":
            return _pick(length, 1)
        case "B":
            return _rows(length)
        case "BT":
            return _spans(_rows(batch), length // batch)
        case "HN":
            return _spans(_pick(length // (group * N), 1), group * N)
        case "3HN":
            G = length // ((group + 2) * N)
            shared = _pick(G, 1)
            heads = _spans(shared, group), group * G + shared, (group + 1) * G + shared
            return _spans(np.concatenate(heads), N)
    return None


def _rows(batch: int) -> Array:
    """Pick rows of the batch: two, or more of many short ones, to see rounding's whole range."""
    return _pick(batch, 1 + batch // 1024)


def _pick(length: int, others: int) -> Array:
    """Pick the last index and some others, alike for equal lengths so that tensors agree."""
    chosen = np.random.default_rng(length).choice(
        length - 1, min(others, length - 1), replace=False
    )
    return np.append(np.sort(chosen), length - 1)


def _spans(numbers: Array, size: int) -> Array:
    return (numbers[:, None] * size + np.arange(size)).ravel()
