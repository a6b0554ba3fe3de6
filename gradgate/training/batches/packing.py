"""Which examples share a row. The functions take their lengths, and return rows of indices."""

from bisect import bisect_left, insort

import numpy as np

from gradgate.oracle.spec.arrays import Array

Rows = list[list[int]]


def best_fit(lengths: Array, seq_len: int) -> Rows:
    """Put each example into the fullest row that has room for it, or else into a new one.

    Taking the longest first would fill a little more, but would sort the rows by the length of
    their examples. Taken in a fixed random order, each row is close to a fair sample.
    """
    order = np.random.default_rng(0).permutation(lengths.size)
    rows: Rows = []
    rooms: list[tuple[int, int]] = []  # the tokens left in a row and its number, ascending
    for index, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        at = bisect_left(rooms, (length, 0))
        room, row = rooms.pop(at) if at < len(rooms) else (seq_len, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(index)
        insort(rooms, (room - length, row))
    return rows


def traded(rows: Rows, lengths: Array, rng: np.random.Generator) -> Rows:
    """Swap examples of equal length at random, which leaves every row as full."""
    places, substitutes = np.argsort(lengths, kind="stable"), np.empty(lengths.size, int)
    substitutes[places] = np.lexsort((rng.permutation(lengths.size), lengths))
    return [substitutes[row].tolist() for row in rows]
