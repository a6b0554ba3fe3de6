"""Which entries of an op are checked when the whole of it is too large for the oracle.

A reference labels the axes along which its op is independent. Only those are sampled, so every
checked entry is computed over the whole of its reduced axes. The last entry is always included.

    S    scattered entries            B   rows of the batch     H    heads
    _    all of the axis              BT  all their tokens      HN   all their channels
    K    all, each compared by itself                           3HN  HN in each of q, k and v
"""

from collections.abc import Iterator

import numpy as np

from gpu.runtimes.base import Runtime
from gpu.tensor import Tensor
from oracle.spec.arrays import Array
from oracle.spec.config import HEAD_SIZE

SCATTERED = 64


def fetch(runtime: Runtime, tensor: Tensor, labels: list[str], batch: int) -> Array:
    """The sampled entries of a tensor. `batch` is B, where the op has one."""
    if not labels:
        return runtime.download(tensor)
    indices = [_indices(label, n, batch) for label, n in zip(labels, tensor.shape, strict=True)]
    if (rows := indices[0]) is None:
        array = runtime.download(tensor)
    else:
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        pieces = (tensor[int(run[0]) : int(run[-1]) + 1] for run in runs)
        array = np.concatenate([runtime.download(piece) for piece in pieces])
    for axis, chosen in enumerate(indices[1:], 1):
        array = array if chosen is None else array.take(chosen, axis)
    return array


def parts(name: str, array: Array, labels: list[str]) -> Iterator[tuple[str, Array]]:
    """Splits what is stacked only for the kernel's sake, so that no part hides behind another."""
    if labels[:1] == ["K"]:
        yield from ((f"{name}[{i}]", np.asarray(part)) for i, part in enumerate(array))
    elif labels[-1:] == ["3HN"]:
        yield from zip((f"{name}.{c}" for c in "qkv"), np.split(array, 3, axis=-1), strict=True)
    else:
        yield name, array


def _indices(label: str, length: int, batch: int) -> Array | None:
    match label:
        case "S":
            return _pick(length, SCATTERED)
        case "B" | "H":
            return _pick(length, 1)
        case "BT":
            return _spans(_pick(batch, 1), length // batch)
        case "HN":
            return _spans(_pick(length // HEAD_SIZE, 1), HEAD_SIZE)
        case "3HN":
            H = length // (3 * HEAD_SIZE)
            return _spans(np.concatenate([part * H + _pick(H, 1) for part in range(3)]), HEAD_SIZE)
    return None


def _pick(length: int, others: int) -> Array:
    """The last and some others. Equal lengths get equal picks, so an op's tensors agree."""
    chosen = np.random.default_rng(length).choice(
        length - 1, min(others, length - 1), replace=False
    )
    return np.append(np.sort(chosen), length - 1)


def _spans(numbers: Array, size: int) -> Array:
    return (numbers[:, None] * size + np.arange(size)).ravel()
