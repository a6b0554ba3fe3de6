"""Summarises a failed tensor's errors: the worst position, their pattern and a heat map."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gradgate.gpu.tensor import ceil_div
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.compare.position import (
    TILE,
    Coordinates,
    Frame,
    Matrix,
    Position,
    coordinates_at,
)

CELLS_ACROSS, CELLS_DOWN = 512, 32
TICKS_ACROSS, TICKS_DOWN, BANDS = 14, 8, 4
MOST_LINES = 72  # any more would hide the cells

# A cell's level is how many of these multiples of the bound its worst element reaches.
LEVELS = (0.1, 1, 10, 100, 1000, np.inf)


class MapAxis(NamedTuple):
    """One axis of the heat map, with its labels and lines. Places along it run from 0 to 1."""

    title: str
    cell: int  # indices to a cell
    worst: float
    ticks: Sequence[tuple[float, str]] = ()
    bands: Sequence[tuple[float, str]] = ()  # the middle of each head or row of the batch
    breaks: Sequence[float] = ()  # between bands
    tiles: Sequence[float] = ()
    documents: Sequence[float] = ()


@dataclass(frozen=True, eq=False)
class ErrorMap:
    """Where a tensor is wrong. `levels` (down, across) is the heat map; any tokens run across."""

    position: Position
    pattern: str
    levels: Array
    across: MapAxis
    down: MapAxis


def map_errors(shares: Array, frame: Frame) -> ErrorMap:
    """Map each element's error over the bound, given as `shares`, with infinity for NaN."""
    matrix = frame.as_matrix(shares.shape)
    shares = shares.reshape(matrix.shape)
    row, column = divmod(int(shares.argmax()), matrix.shape[1])
    position, pattern = matrix.position(row, column), _pattern(shares >= 1, matrix, frame.sampled)
    if matrix.tokens:
        tokens = {name: matrix.rows[name] for name in ("batch", "token") if name in matrix.rows}
        across = _token_lines(_map_axis(tokens, row, CELLS_ACROSS, TICKS_ACROSS), matrix)
        shares, down = shares.T, _map_axis(matrix.columns, column, CELLS_DOWN, TICKS_DOWN)
    else:
        across = _map_axis(matrix.columns, column, CELLS_ACROSS // 4, TICKS_DOWN)
        down = _map_axis(matrix.rows, row, CELLS_DOWN * 2, TICKS_DOWN)
    for axis, side in enumerate((down, across)):
        shares = np.maximum.reduceat(shares, np.arange(0, shares.shape[axis], side.cell), axis)
    return ErrorMap(position, pattern, np.digitize(shares, LEVELS).astype(np.uint8), across, down)


def _pattern(wrong: Array, matrix: Matrix, sampled: bool) -> str:
    """Describe how many elements are wrong, and what they have in common."""
    count, rows, columns = wrong.sum(), wrong.max(axis=1), wrong.max(axis=0)
    if wrong.size == 1 or not count:
        return ""
    elements = f"{count:,} of {wrong.size:,} {'sampled ' * sampled}elements"
    if count == 1:
        return f"{elements} is wrong"
    facts, by_row = [f"{elements} are wrong"], dict(matrix.rows)
    if matrix.tokens and rows.size > 1:
        facts[0] += f", in {rows.sum():,} of {rows.size:,} tokens"
        if 1 < rows.sum() < rows.size:
            shared = {kind: on.sum() for kind, on in matrix.edges().items() if on[rows].all()}
            if shared and min(shared.values()) < rows.size:
                facts.append(f"every wrong token is {min(shared, key=shared.__getitem__)}")
                del by_row["token"]
            first = Position(coordinates_at(matrix.rows, int(rows.argmax())))
            facts.append(f"the first is {first}")
    limits = [*_limits(by_row, rows), *_limits(matrix.columns, columns)]
    return "; ".join([*facts, f"only {', '.join(limits)}"] if limits else facts)


def _limits(axis: Coordinates, wrong: Array) -> list[str]:
    """Describe each coordinate whose wrong elements lie within half of its range."""
    limits = []
    for name, numbers in axis.items():
        low, high = numbers[wrong].min(), numbers[wrong].max()
        if low >= 0 and 2 * (high - low + 1) <= np.ptp(numbers) + 1:
            limits.append(str(Position({name: low})) if low == high else f"{name} {low} to {high}")
    return limits


def _map_axis(axis: Coordinates, worst: int, cells: int, labels: int) -> MapAxis:
    """Lay out an axis: its last coordinate gets the ticks, and the others make the bands."""
    if not axis:
        return MapAxis("", 1, 0.5)
    *outer, inner = axis
    length = axis[inner].size
    cell = ceil_div(length, cells)
    span = cell * ceil_div(length, cell)
    changes = np.any([np.diff(axis[name]) != 0 for name in outer], axis=0)
    parts = list(pairwise([0, *(np.flatnonzero(changes) + 1).tolist(), length]))
    breaks = [start / span for start, _ in parts[1:] if len(parts) <= MOST_LINES]
    bands = [
        ((start + end) / 2 / span, _band({name: axis[name] for name in outer}, start))
        for start, end in parts[:: ceil_div(len(parts), BANDS)]
        if outer
    ]
    step = 1 << (ceil_div(length, labels) - 1).bit_length()
    ticks = [
        ((i + 0.5) / span, str(axis[inner][i]))
        for start, end in parts
        for i in range(start, end - step * 3 // 4, step)
        if axis[inner][i] >= 0
    ]
    return MapAxis(inner.removesuffix(" at"), cell, (worst + 0.5) / span, ticks, bands, breaks)


def _band(axis: Coordinates, index: int) -> str:
    return str(Position(coordinates_at(axis, index))).replace("key/value", "k/v") or "filler"


def _token_lines(side: MapAxis, matrix: Matrix) -> MapAxis:
    """Add a line wherever a tile or a packed document begins."""
    edges, span = matrix.edges(), side.cell * ceil_div(matrix.shape[0], side.cell)

    def lines(kind: str) -> list[float]:
        found = np.flatnonzero(edges[f"the first of {kind}"]) / span
        return found.tolist() if found.size <= MOST_LINES else []

    return side._replace(tiles=lines(f"a {TILE}-token tile"), documents=lines("a packed document"))
