"""Checks a kernel at sizes that are too large for the oracle.

Along the axes where the op is independent, such as rows and heads, a sample of slices is drawn and
then repeated. The oracle computes each slice once, and of its copies the worst one is checked. So
no element goes unseen, and sums over those axes have all their terms.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.parity.check.comparison import Expected, expect
from gradgate.parity.check.dtypes import Dtype
from gradgate.parity.check.op import Op, Problem, is_real
from gradgate.parity.compare.position import Coordinates, Frame
from gradgate.parity.spec.rounding import Rounding

REAL = "real sizes"

DRAWS = 2  # of the oracle's roundings, if every result is so large that each draw is typical
LARGE = 64


@dataclass(frozen=True)
class Tiling:
    """How the drawn part of a case repeats up to its `sizes`."""

    op: Op
    sizes: Mapping[str, int]

    def damped(self, problem: Problem) -> Problem:
        """Shrink the upstream gradients, so that sums of copies are no larger than random sums."""
        copies = math.prod(self.sizes[s] / self.op.period(self.sizes)[s] for s in self.op.periods)
        upstream = {name: dy / math.sqrt(copies) for name, dy in problem.upstream.items()}
        return replace(problem, upstream=upstream)

    def whole(self, problem: Problem, dtype: Dtype) -> Problem:
        """Repeat the arguments and upstream gradients to their full sizes, in `dtype`."""
        stored = problem.mapped(lambda _, x: x.astype(dtype) if is_real(x) else x)
        return stored.mapped(lambda name, x: _tile(x, self.shape(name, x)))

    def worst_copies(
        self, problem: Problem, got: Mapping[str, Array], dtype: Dtype
    ) -> list[tuple[Array, Expected]]:
        """Return each result cut down to the worst copy of each slice, and what that should be."""
        like = problem.upstream | dict(zip(problem.gradients, problem.inputs.values(), strict=True))
        first = {name: x[tuple(map(slice, like[name].shape[: x.ndim]))] for name, x in got.items()}
        pairs, draws = [], DRAWS if all(x.size >= LARGE for x in first.values()) else None
        for name, expected in expect(self.op, problem, first, dtype, draws, self._oracle).items():
            x, shape = got[name], self.shape(name, expected.exact)
            if x.shape != shape:  # which is all that its check will say
                pairs.append((x, replace(expected, exact=np.broadcast_to(0.0, shape), rounded=[])))
            elif shape == expected.exact.shape:
                pairs.append((x, expected))
            else:
                picks = _worst_indices(x, expected)
                axes: list[Coordinates] = [
                    {axis: pick} for axis, pick in zip(self.op.axes(name), picks, strict=True)
                ]
                pairs.append((x[np.ix_(*picks)], replace(expected, frame=Frame(axes, None, True))))
        return pairs

    def shape(self, tensor: str, part: Array) -> tuple[int, ...]:
        """Return the full shape of a tensor, given its drawn part."""
        period = self.op.period(self.sizes)
        ratios = {axis: (self.sizes[s], period[s]) for s, (axis, _) in self.op.periods.items()}
        pairs = (ratios.get(axis, (1, 1)) for axis in self.op.axes(tensor))
        return tuple(n * full // drawn for n, (full, drawn) in zip(part.shape, pairs, strict=False))

    def _copies(self, tensor: str, part: Array) -> Array:
        """Return how often each element of a tensor's drawn part occurs in the whole."""
        shapes = zip(self.shape(tensor, part), part.shape, strict=True)
        counts = (np.bincount(np.arange(n) % m) if n > m else np.ones(1) for n, m in shapes)
        return reduce(np.multiply.outer, counts, np.ones(()))

    def _oracle(self, problem: Problem, rounding: Rounding | None) -> dict[str, Array]:
        """Run the oracle with each slice counted as often as it occurs."""
        upstream = {name: dy * self._copies(name, dy) for name, dy in problem.upstream.items()}
        copies = {name: self._copies(name, np.asarray(x)) for name, x in problem.arguments.items()}
        results = self.op.oracle(replace(problem, upstream=upstream, copies=copies), rounding)
        shares = {f"d{name}": copies[name] for name in problem.inputs}
        return {name: x / shares.get(name, 1) for name, x in results.items()}


def _tile(x: Array, shape: tuple[int, ...]) -> Array:
    for axis, n in reversed(list(enumerate(shape))):
        x = x if n == x.shape[axis] else x.take(np.arange(n) % x.shape[axis], axis)
    return x


def _worst_indices(got: Array, expected: Expected) -> list[Array]:
    """Return, for each axis, where the worst copy of each of its drawn slices is."""
    wanted, known = expected.exact, expected.known
    whole = tuple(i - 1 for i in range(1, got.ndim) if got.shape[i] == wanted.shape[i])

    def errors(i: int) -> Array:
        want, counts = (_tile(np.asarray(x[i % len(x)]), got.shape[1:]) for x in (wanted, known))
        return (np.abs(got[i].astype(np.float64) - want) * counts).max(whole, keepdims=True)

    worst, picks = np.stack([errors(i) for i in range(len(got))]), []
    for axis, (n, period) in enumerate(zip(got.shape, wanted.shape, strict=True)):
        along = np.moveaxis(worst, axis, 0).reshape(worst.shape[axis], -1).max(axis=1)
        copies = [0 if n == period else along[i::period].argmax() for i in range(period)]
        picks.append(np.arange(period) + period * np.array(copies))
    return picks
