"""Where in a tensor an element lies, in the words of someone who writes kernels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradgate.gpu.ops.attention import PANEL
from gradgate.gpu.ops.spans import CHUNK
from gradgate.oracle.spec.arrays import Array

TILE = CHUNK  # tokens; a warp's share of a panel is as long

# For each index along an axis, what it stands for: {"batch": [0, 0, 1], "token": [0, 1, 0]}.
# A negative number means that the index has no such coordinate. A name like "gate|up" counts
# its alternatives.
Coordinates = Mapping[str, Array]


class Tokens(NamedTuple):
    """`positions` (B,T) count from each document's start. `block` is MoBA's, if it is in use."""

    positions: Array
    block: int = 0

    def edges(self, batch: Array, token: Array) -> dict[str, Array]:
        """Each kind of edge, and which of these tokens are on it."""
        T, position = self.positions.shape[1], self.positions[batch, token]
        following = self.positions[batch, np.minimum(token + 1, T - 1)]
        spans = [(f"a {TILE}-token tile", token, TILE), (f"a {PANEL}-token panel", token, PANEL)]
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
    """`edges` are those that its token is on; None if the element belongs to no token."""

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
        """Of the element at `index`."""
        sheet = self.sheet(shape)
        return sheet.position(*divmod(int(np.ravel_multi_index(index, shape)), sheet.shape[1]))

    def sheet(self, shape: tuple[int, ...]) -> "Sheet":
        """Rows end with the axis of tokens. Without one, only the last axis makes the columns."""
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
        return Sheet((math.prod(shape[:cut]), math.prod(shape[cut:])), rows, columns, tokens)


class Sheet(NamedTuple):
    """A tensor seen as a matrix. With `tokens`, each row belongs to a token."""

    shape: tuple[int, int]
    rows: Coordinates
    columns: Coordinates
    tokens: Tokens | None

    def edges(self, rows: slice = slice(None)) -> dict[str, Array]:
        """Each kind of edge, and which of the rows are on it."""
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
    """For the axes of a tensor of which nothing is known."""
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
