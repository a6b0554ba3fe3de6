"""Rows of tokens, checked once on their way to any back end."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import L2WRAP_STRENGTH
from gradgate.oracle.spec.errors import GradgateError

IGNORED = -100


@dataclass(frozen=True)
class Batch:
    """Three contiguous int32 arrays (B,T). Build one with `Batch.of`.

    `targets` are already shifted. `positions` count each token's place in its own document,
    so a 0 starts a new one and nothing before it is seen.
    """

    input_ids: Array
    targets: Array
    positions: Array

    @classmethod
    def of(
        cls,
        vocab_size: int,
        input_ids: ArrayLike,
        targets: ArrayLike | None = None,
        positions: ArrayLike | None = None,
    ) -> "Batch":
        """Check and copy. By default no target is trained and each row is one document."""
        ids = _integers("input_ids", input_ids)
        time = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
        wanted = np.full(ids.shape, IGNORED) if targets is None else _integers("targets", targets)
        places = time if positions is None else _integers("positions", positions)
        for name, array in (("targets", wanted), ("positions", places)):
            if array.shape != ids.shape:
                raise GradgateError(f"{name} has shape {array.shape}, input_ids {ids.shape}.")

        outside = f"outside the vocabulary (0 to {vocab_size - 1})"
        _refuse("input_ids", ids, (ids < 0) | (ids >= vocab_size), outside)
        unknown = (wanted < 0) | (wanted >= vocab_size)
        _refuse("targets", wanted, unknown & (wanted != IGNORED), f"{outside} and not {IGNORED}")
        if positions is not None:
            starts = np.maximum.accumulate(np.where(places == 0, time, 0), axis=1)
            _refuse("positions", places, places != time - starts, "not counting up from the last 0")
        return cls(*(np.array(a, np.int32, order="C") for a in (ids, wanted, places)))

    @property
    def shape(self) -> tuple[int, int]:
        return self.input_ids.shape[0], self.input_ids.shape[1]

    @property
    def trained(self) -> int:
        return int(np.count_nonzero(self.targets != IGNORED))


def loss_weights(batches: Sequence[Batch], l2wrap: bool) -> tuple[float, float]:
    """The weight of each target and L2Wrap's weight at each position, over a whole step."""
    trained = sum(batch.trained for batch in batches)
    positions = sum(batch.input_ids.size for batch in batches)
    return 1 / max(trained, 1), L2WRAP_STRENGTH / max(positions, 1) if l2wrap else 0.0


def _integers(name: str, values: ArrayLike) -> Array:
    try:
        array = np.asarray(values)
    except ValueError:
        raise GradgateError(f"The rows of {name} differ in length.") from None
    if array.ndim != 2 or array.size == 0:
        raise GradgateError(f"{name} must have shape [B, T] and not be empty, not {array.shape}.")
    if array.dtype.kind not in "iu":
        raise GradgateError(f"{name} must hold integers, not {array.dtype}.")
    return array


def _refuse(name: str, array: Array, bad: Array, reason: str) -> None:
    if bad.any():
        row, column = np.argwhere(bad)[0]
        raise GradgateError(f"{name}[{row}, {column}] is {array[row, column]}, {reason}.")
