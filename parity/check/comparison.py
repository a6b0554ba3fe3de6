"""Compares a kernel's results with the oracle's, by the gate's metric and bounds."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.parity.check.dtypes import Dtype, is_half, smallest_normal
from gradgate.parity.check.op import Op, Problem
from gradgate.parity.compare import bounds
from gradgate.parity.compare.metric import Check, compare, largest
from gradgate.parity.compare.position import Frame, Tokens
from gradgate.parity.spec.rounding import Rounding

# A row that is this many times smaller than its tensor is measured on a scale that much finer.
# Any finer, and float32's own error would show in rows that are small through cancellation.
MAGNIFICATIONS = 4, 16
FAINTEST_ELEMENT = 1e-6  # of the largest element; a softmax's far tail may underflow
FEW = 8  # so few sums may all cancel by chance, so their bound has no ceiling

Oracle = Callable[[Problem, Rounding | None], dict[str, Array]]


@dataclass(frozen=True)
class Expected:
    """What a result should be: `exact`, or as far from it as the `rounded` ones are.

    Each is 0 outside the elements that are `known`. A result that is zero by structure, or nearly,
    has a `scale` to be measured against.
    """

    name: str
    exact: Array
    rounded: list[Array]
    known: Array
    scale: float
    by_row: bool
    small: Array | None
    frame: Frame
    dtype: Dtype

    def checks(self, got: Array) -> list[Check]:
        """Check a result as a whole, and then in its small parts, up to the first failure."""
        if is_half(got.dtype) and got.dtype != self.dtype:
            got = got.astype(np.float32)  # a rounding that nobody asked for is an error like any
        measures: list[Callable[..., Check]] = [partial(compare, self.name, scale=self.scale)]
        if got.shape == self.exact.shape:
            got = _only(self.known | ~np.isfinite(got), got)
            if self.by_row and got.ndim > 1 and not self.scale:
                measures.append(partial(_compare_small_rows, self.name))
            if self.small is not None:
                measures.append(partial(_compare_small_elements, self.name, self.small, got.dtype))
        checks: list[Check] = []
        for measure in measures:
            # Beyond its own rounding, a stored result errs at most as much as it did before it.
            honest = (measure(x, self.exact, math.inf) for x in self.rounded)
            worst = max((check.error for check in honest), default=0)
            bound = bounds.rounded_op_bound(worst)
            if self.exact.size <= FEW:
                bound = max(bound, bounds.MARGIN * worst)
            check = measure(got, self.exact, bound, frame=self.frame)
            if not check.passed:
                return [*checks, _with_factor(check, got, self.exact)]
            checks.append(check)
        return checks

    def over_least(self, got: Array) -> float:
        """Return a result's RMS error over that of rounding the exact one. NaN if that is 0."""
        if got.shape != self.exact.shape or self.scale:
            return math.nan
        error, least = (
            float(np.linalg.norm(_only(self.known, x).astype(np.float64) - self.exact))
            for x in (got, self.exact.astype(got.dtype))
        )
        return error / least if least else math.nan


def expect(
    op: Op,
    problem: Problem,
    got: Mapping[str, Array],
    dtype: Dtype,
    draws: int | None = None,
    oracle: Oracle | None = None,
) -> dict[str, Expected]:
    """Run the oracle exactly, and with its roundings or the first `draws` of them."""
    problem, oracle = op.adopt_choices(problem, got, dtype), oracle or op.oracle
    results = oracle(problem, None)
    rounded = [oracle(problem, rounding) for rounding in op.roundings(problem, dtype)[:draws]]
    exact = {name: np.asarray(np.nan_to_num(x)) for name, x in results.items()}
    positions = problem.oracle_only.get("positions")
    tokens = None if positions is None else Tokens(positions, problem.oracle_only.get("chunk", 0))

    def expected(name: str) -> Expected:
        known = np.asarray(~np.isnan(results[name]))
        return Expected(
            name,
            exact[name],
            [np.where(known & np.isfinite(x[name]), x[name], exact[name]) for x in rounded],
            known,
            op.other_scale(name, problem, exact),
            problem.by_row,
            problem.small.get(name),
            Frame(op.axes(name), tokens, sampled=not known.all()),
            dtype,
        )

    return {name: expected(name) for name in got}


def _compare_small_rows(
    name: str, got: Array, wanted: Array, bound: float, frame: Frame | None = None
) -> Check:
    """Check small rows on a finer scale, since they could be wholly wrong within the bound."""
    name, sizes, checks = f"{name} in small rows", np.abs(wanted).max(axis=-1, keepdims=True), []
    for magnification in MAGNIFICATIONS:
        scale = largest(sizes) / magnification
        small = sizes <= scale
        checks.append(compare(name, _only(small, got), _only(small, wanted), bound, scale, frame))
    return max(checks, key=lambda check: check.error)


def _compare_small_elements(
    name: str,
    mask: Array,
    stored: Dtype,
    got: Array,
    wanted: Array,
    bound: float,
    frame: Frame | None = None,
) -> Check:
    small = _only(mask, wanted)
    scale = max(largest(small), FAINTEST_ELEMENT * largest(wanted), smallest_normal(stored))
    return compare(f"{name} in small elements", _only(mask, got), small, bound, scale, frame)


def _only(where: Array, x: Array) -> Array:
    """Zero `x` outside a mask, but keep its dtype, whose rounding `compare` allows for."""
    return np.where(where, x, x.dtype.type(0))


def _with_factor(check: Check, got: Array, wanted: Array) -> Check:
    """Add to a failed check's detail that a constant factor explains it, if one does."""
    if not math.isfinite(check.error) or wanted.size == 1 or not wanted.any():
        return check
    factor = float(np.vdot(got.astype(np.float64), wanted) / np.vdot(wanted, wanted))
    if not got.any():
        return replace(check, detail=f"all zero; {check.detail}")
    if compare(check.name, got, wanted * factor, min(check.bound, check.error / 16)).passed:
        return replace(check, detail=f"{factor:.4g} times the oracle's; {check.detail}")
    return check
