"""Describes where in a tensor an element lies: its batch row, token, head and tile edges."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradgate.gpu.ops.attention import STAGE_TOKENS
from gradgate.gpu.ops.spans import CHUNK
from gradgate.oracle.spec.arrays import Array

TILE = CHUNK  # tokens in a WKV chunk, and in a warp's share of attention's shared tile

# For each index along an axis, what it stands for: {"batch": [0, 0, 1], "token": [0, 1, 0]}.
# A negative number means that the index has no such coordinate. A name like "gate|up" counts
# its alternatives.
Coordinates = Mapping[str, Array]


class Tokens(NamedTuple):
    """A batch's `positions` (B,T) within their documents, and MoBA's `block` size or 0."""

    positions: Array
    block: int = 0

    def edges(self, batch: Array, token: Array) -> dict[str, Array]:
        """Return, for each kind of edge, which of these tokens are on it."""
        T, position = self.positions.shape[1], self.positions[batch, token]
        following = self.positions[batch, np.minimum(token + 1, T - 1)]
        spans = [(f"a {size}-token tile", token, size) for size in (TILE, STAGE_TOKENS)]
        spans += [("a MoBA block", position, self.block)] if self.block else []
        edges = {}
        for span, number, size in spans:
            edges[f"the first of {span}"] = number % size == 0
            edges[f"the last of {span}"] = number % size == size - 1
        return edges | {
            "the first of a packed document": (position == 0) & (token > 0),
            "the last of a packed document": (following == 0) & (token < T - 1),
            "the last of its row": token == T - 1,
            "in the ragged tail": token >= T - T % TILE,
        }


class Position(NamedTuple):
    """An element's coordinates, and the `edges` that its token is on (None without a token)."""

    coordinates: dict[str, int]
    edges: tuple[str, ...] | None = None

    def __str__(self) -> str:
        words = ", ".join(
            name.split("|")[number] if "|" in name else f"{name} {number}"
            for name, number in self.coordinates.items()
        )
        if self.edges is None:
            return words
        return f"{words} ({'; '.join(self.edges) or 'not on a tile edge'})"


@dataclass(frozen=True)
class Frame:
    """What a tensor's axes mean: `Frame(("batch", "token", "head", "channel"), Tokens(positions))`.

    Without `tokens`, each row of the batch is one document. An axis that is merged or sampled is
    given by its coordinates instead of a name.
    """

    axes: Sequence[str | Coordinates]
    tokens: Tokens | None = None
    sampled: bool = False

    def position(self, shape: tuple[int, ...], index: Sequence[int]) -> Position:
        """Return the position of the element at `index`."""
        matrix = self.as_matrix(shape)
        return matrix.position(*divmod(int(np.ravel_multi_index(index, shape)), matrix.shape[1]))

    def as_matrix(self, shape: tuple[int, ...]) -> "Matrix":
        """View a tensor as a matrix, split after the token axis or else before the last axis."""
        axes: list[Coordinates] = [
            ({axis: np.arange(length)} if axis else {}) if isinstance(axis, str) else axis
            for axis, length in zip(self.axes, shape, strict=True)
        ]
        cut = next((i + 1 for i, axis in enumerate(axes) if "token" in axis), len(axes) - 1)
        rows, columns = _merged(axes[:cut], shape[:cut]), _merged(axes[cut:], shape[cut:])
        tokens = None
        if "token" in rows:
            B, T = int(np.max(rows.get("batch", 0))) + 1, int(rows["token"].max()) + 1
            tokens = self.tokens or Tokens(np.broadcast_to(np.arange(T), (B, T)))
        return Matrix((math.prod(shape[:cut]), math.prod(shape[cut:])), rows, columns, tokens)


class Matrix(NamedTuple):
    """A tensor seen as a matrix. With `tokens`, each row belongs to a token."""

    shape: tuple[int, int]
    rows: Coordinates
    columns: Coordinates
    tokens: Tokens | None

    def edges(self, rows: slice = slice(None)) -> dict[str, Array]:
        """Return, for each kind of edge, which of the rows are on it."""
        if self.tokens is None:
            return {}
        token = self.rows["token"][rows]
        batch = self.rows["batch"][rows] if "batch" in self.rows else np.zeros_like(token)
        return {kind: on & (token >= 0) for kind, on in self.tokens.edges(batch, token).items()}

    def position(self, row: int, column: int) -> Position:
        found = coordinates_at(self.rows, row) | coordinates_at(self.columns, column)
        edges = tuple(kind for kind, on in self.edges(slice(row, row + 1)).items() if on[0])
        return Position(found, edges if "token" in found else None)


def plain_names(shape: tuple[int, ...]) -> tuple[str, ...]:
    """Return generic names for the axes of a tensor whose layout is unknown."""
    if len(shape) == 2:
        return "row", "column"
    if math.prod(shape[:-1]) == 1:
        return (*[""] * (len(shape) - 1), "element")[: len(shape)]
    return tuple(f"axis {number} at" for number in range(len(shape)))


def coordinates_at(axis: Coordinates, index: int) -> dict[str, int]:
    return {name: int(numbers[index]) for name, numbers in axis.items() if numbers[index] >= 0}


def _merged(axes: Sequence[Coordinates], shape: tuple[int, ...]) -> Coordinates:
    return {
        name: numbers[indices.ravel()]
        for axis, indices in zip(axes, np.indices(shape), strict=True)
        for name, numbers in axis.items()
    }
