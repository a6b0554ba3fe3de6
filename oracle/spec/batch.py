"""Rows of tokens, checked once on their way to any back end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError

IGNORED = -100
L2WRAP_STRENGTH = 1e-4


@dataclass(frozen=True)
class Batch:
    """Three contiguous int32 arrays (B,T). Build one with `Batch.of`.

    `targets` are already shifted. `positions` count each token's place in its own document,
    so a 0 starts a new one and nothing before it is seen. `weights` (B,T), if there are any,
    multiply each target's cross-entropy, and may be zero or negative. `dropout_keys` (B,T) decide
    each token's masks where gradients are computed; without them nothing is dropped.
    """

    input_ids: Array
    targets: Array
    positions: Array
    weights: Array | None = None
    dropout_keys: Array | None = None

    @classmethod
    def of(
        cls,
        vocab_size: int,
        input_ids: ArrayLike,
        targets: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> "Batch":
        """Check and copy. By default no target is trained and each row is one document."""
        ids = _matrix("input_ids", input_ids)
        time = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
        wanted = np.full(ids.shape, IGNORED) if targets is None else _matrix("targets", targets)
        places = time if positions is None else _matrix("positions", positions)
        factors = None if weights is None else _matrix("weights", weights, "biuf").astype(float)
        for name, array in (("targets", wanted), ("positions", places), ("weights", factors)):
            if array is not None and array.shape != ids.shape:
                raise GradgateError(f"{name} has shape {array.shape}, input_ids {ids.shape}.")

        outside = f"outside the vocabulary (0 to {vocab_size - 1})"
        _refuse("input_ids", ids, (ids < 0) | (ids >= vocab_size), outside)
        unknown = (wanted < 0) | (wanted >= vocab_size)
        _refuse("targets", wanted, unknown & (wanted != IGNORED), f"{outside} and not {IGNORED}")
        if positions is not None:
            starts = np.maximum.accumulate(np.where(places == 0, time, 0), axis=1)
            _refuse("positions", places, places != time - starts, "not counting up from the last 0")
        if factors is not None:
            factors[wanted == IGNORED] = 0
            _refuse("weights", factors, ~(abs(factors) < 3e38), "not a finite float32")
        ids, wanted, places = (np.array(a, np.int32, order="C") for a in (ids, wanted, places))
        return cls(ids, wanted, places, factors)

    def columns(self, start: int, stop: int) -> "Batch":
        """Tokens `start` to `stop` of every row. Their positions need not start at 0."""
        return Batch(**{n: x[:, start:stop] for n, x in vars(self).items() if x is not None})

    @property
    def shape(self) -> tuple[int, int]:
        return self.input_ids.shape[0], self.input_ids.shape[1]

    @property
    def trained(self) -> int:
        return int(np.count_nonzero(self.targets != IGNORED))


class Totals(NamedTuple):
    """How many trained targets and positions a whole step has, on all ranks together."""

    trained: int
    positions: int

    @classmethod
    def of(cls, batches: Sequence[Batch]) -> "Totals":
        return cls(sum(x.trained for x in batches), sum(x.input_ids.size for x in batches))

    def loss_scales(self, l2wrap: bool) -> tuple[float, float]:
        """The factor of each target's cross-entropy, and that of L2Wrap at each position."""
        return 1 / max(self.trained, 1), l2wrap * L2WRAP_STRENGTH / max(self.positions, 1)


def _matrix(name: str, values: ArrayLike, kinds: str = "iu") -> Array:
    try:
        array = np.asarray(values)
    except ValueError:
        raise GradgateError(f"The rows of {name} differ in length.") from None
    except (TypeError, RuntimeError) as error:  # a tensor on a GPU, in bfloat16 or with a gradient
        raise GradgateError(f"NumPy cannot read {name}: {error}") from None
    if array.ndim != 2 or array.size == 0:
        raise GradgateError(f"{name} must have shape [B, T] and not be empty, not {array.shape}.")
    if array.dtype.kind not in kinds:
        noun = "numbers" if "f" in kinds else "integers"
        raise GradgateError(f"{name} must hold {noun}, not {array.dtype}.")
    return array


def _refuse(name: str, array: Array, bad: Array, reason: str) -> None:
    if bad.any():
        row, column = np.argwhere(bad)[0]
        raise GradgateError(f"{name}[{row}, {column}] is {array[row, column]}, {reason}.")
