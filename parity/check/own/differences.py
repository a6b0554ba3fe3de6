"""Finds a gradient from a forward function alone, by central differences in float64.

An input is seen as a matrix. Its rows are the slices that do not affect each other's outputs, such
as the tokens of a norm, so two evaluations give a whole column. Of many columns, a sample is taken.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from gradgate.oracle.spec.arrays import Array

COLUMNS = 64  # at most
STEPS = 2.0**-20, 2.0**-26, 2.0**-14, 2.0**-8  # relative; the first that is straight enough is used
STRAIGHT = 1e-5  # a typical second difference over the first
KINK = 1e-4  # where the slopes on both sides differ by more, any between them is right
NOISE = 16 * 2.0**-53  # of the function's value

Forward = Callable[[Array], list[Array]]


@dataclass(frozen=True)
class Differences:
    """How to differentiate by one input.

    `elements` (rows, columns) indexes the flat input. For each output that the input affects,
    `row_axes` has the axes that correspond to the rows.
    """

    step: float
    elements: Array
    row_axes: dict[int, list[int]]
    sample: Array  # of the columns

    def gradient(self, forward: Forward, x: Array, upstream: Sequence[Array]) -> Array:
        """Return the gradient of Σ upstream · forward(x): NaN where not sampled or unsure."""
        steps, middle, sampled = (
            self.step * magnitudes(x),
            forward(x),
            self.elements[:, self.sample],
        )
        sides = np.array([self._sides(forward, x, steps, middle, upstream, at) for at in sampled.T])
        up, down = sides.transpose(1, 2, 0) / steps.flat[sampled]
        slopes = (up + down) / 2
        size = np.sqrt(self._by_row([y**2 for y in middle], [dy**2 for dy in upstream]))
        noise, sizes = NOISE * size[:, None] / steps.flat[sampled], np.abs(np.nan_to_num(slopes))
        smooth = np.abs(up - down) <= KINK * np.maximum(sizes, np.median(sizes)) + noise
        gradient = np.full(x.shape, np.nan)
        if (sizes <= noise).all():  # its terms cancel
            gradient.flat[sampled] = np.where(smooth, 0, np.nan)
        else:
            gradient.flat[sampled] = np.where(smooth & (noise < KINK * sizes.max()), slopes, np.nan)
        return gradient

    def with_worst_column(
        self, forward: Forward, x: Array, upstream: Sequence[Array], got: Array, rng: Generator
    ) -> "Differences":
        """Add to the sample the column where `got` is furthest off, as found by bisection."""
        columns = np.setdiff1d(np.arange(self.elements.shape[1]), self.sample)
        steps, middle = self.step * magnitudes(x) * rng.choice([-1, 1], x.shape), forward(x)
        predicted = np.nan_to_num(got.astype(np.float64)) * steps

        def miss(some: Array) -> float:
            at = self.elements[:, some]
            up, down = self._sides(forward, x, steps, middle, upstream, at)
            misses = np.abs((up + down) / 2 - predicted.flat[at].sum(axis=1)) - np.abs(up - down)
            return float(np.nan_to_num(misses).max())

        while len(columns) > 1:
            columns = max(np.array_split(columns, 2), key=miss)
        return replace(self, sample=np.union1d(self.sample, columns))

    def _sides(
        self,
        forward: Forward,
        x: Array,
        steps: Array,
        middle: list[Array],
        upstream: Sequence[Array],
        at: Array,
    ) -> tuple[Array, Array]:
        """Return each row's rise over a step of the elements `at`, and over the step before."""
        move = np.zeros(x.shape)
        move.flat[at] = steps.flat[at]
        up, down = (
            self._by_row(list(map(np.subtract, forward(x + sign * move), middle)), upstream)
            for sign in (1, -1)
        )
        return up, -down

    def _by_row(self, outputs: Sequence[Array], upstream: Sequence[Array]) -> Array:
        total = np.zeros(len(self.elements))
        for i, axes in self.row_axes.items():
            terms = np.moveaxis(outputs[i] * upstream[i], axes, range(len(axes)))
            total += terms.reshape(len(total), -1).sum(axis=1)
        return total


def plan_differences(
    forward: Forward,
    x: Array,
    names: Sequence[str],
    outputs: Sequence[Sequence[str]],
    rng: Generator,
) -> Differences:
    """Find a step for `x`, and its independent axes among those whose `names` the outputs share."""
    middle, direction = forward(x), magnitudes(x) * rng.uniform(0.5, 1, x.shape)
    direction = direction * rng.choice([-1, 1], x.shape)
    straight = (h for h in STEPS if _bend(forward, x, h * direction, middle) < STRAIGHT)
    step = next(straight, STEPS[0])

    def changes(where: Array | bool) -> list[Array]:
        return list(map(np.not_equal, forward(x + step * direction * where), middle))

    def independent(axis: int) -> bool:
        """Any two indices differ in some bit, so one of these halves separates them."""
        name, index = names[axis], np.arange(x.shape[axis])
        if names.count(name) > 1 or any(name not in outputs[i] for i in affected):
            return False
        for bit, value in np.ndindex((len(index) - 1).bit_length(), 2):
            moved = (index >> bit) % 2 == value
            changed = changes(moved.reshape(-1, *[1] * (x.ndim - axis - 1)))
            if any(changed[i].compress(~moved, outputs[i].index(name)).any() for i in affected):
                return False
        return True

    affected = [i for i, changed in enumerate(changes(True)) if changed.any()]
    rows = [axis for axis in range(x.ndim) if independent(axis)]
    indices = np.moveaxis(np.arange(x.size).reshape(x.shape), rows, range(len(rows)))
    elements = indices.reshape(math.prod(x.shape[axis] for axis in rows), -1)
    width = elements.shape[1]
    sample = np.union1d([0, width - 1], rng.permutation(width)[:COLUMNS])
    row_axes = {i: [outputs[i].index(names[axis]) for axis in rows] for i in affected}
    return Differences(step, elements, row_axes, sample)


def magnitudes(x: Array) -> Array:
    """Return each element's size, or a typical one's if that is larger."""
    return np.asarray(np.maximum(np.abs(x), np.median(np.abs(x)) or 1))


def _bend(forward: Forward, x: Array, move: Array, middle: list[Array]) -> float:
    """Return a typical second difference over the first, which curvature and noise both raise."""
    above, at, below = (
        np.concatenate([y.ravel() for y in ys])
        for ys in (forward(x + move), middle, forward(x - move))
    )
    moved = above != below
    bends = np.abs(above - 2 * at + below)[moved] / np.abs(above - below)[moved]
    return float(np.median(bends)) if moved.any() else np.inf
