"""Finds what one call's results cannot show: changed inputs, unwritten or unrepeatable results."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.parity.check.calling import Results
from gradgate.parity.check.comparison import Expected
from gradgate.parity.check.dtypes import is_half
from gradgate.parity.check.outcome import Outcome, failure
from gradgate.parity.compare import bounds
from gradgate.parity.compare.metric import Check, compare, largest

CHANGED, UNWRITTEN, UNREPEATABLE = "changed", "unwritten", "between calls"  # how their names end

MISFIT = 1 / 16  # the share of a gradient that a buffer which holds it may leave unexplained


def check_inputs(
    outcome: Outcome, results: Results, gradients: Collection[str], overwrites: Collection[str]
) -> None:
    """Fail each input that the kernel wrote to, unless it was declared or now holds a gradient."""
    for name, (before, after) in results.changed.items():
        if name in overwrites:
            continue
        held = (x for x in gradients if x in results.tensors and _holds(after, results.tensors[x]))
        if gradient := next(held, None):
            outcome.notes.append(f"It overwrites {name} to hold {gradient}.")
            continue
        detail = f"the kernel changed its shape to {list(after.shape)}"
        if after.shape == before.shape:
            written = np.argwhere((after != before) | (np.signbit(after) != np.signbit(before)))
            detail = f"the kernel wrote to {len(written):,} of its {before.size:,} elements"
            detail += f", the first at {written[0].tolist()}"
        outcome.checks.append(failure(f"{name} {CHANGED}", detail))


def check_written(expected: Expected, with_nan: Array, with_zero: Array) -> list[Check]:
    """Fail a result if it has NaN just when uninitialised memory does."""
    if not np.isnan(with_nan).any() or np.isnan(with_zero).any():
        return []
    check = expected.checks(with_nan)[0]
    detail = f"{check.detail}; they follow what was in uninitialised memory"
    return [replace(check, name=f"{expected.name} {UNWRITTEN}", detail=detail)]


def check_twice(outcome: Outcome, expected: Expected, first: Array, second: Array) -> list[Check]:
    """Check a result of two equal calls."""
    name, checks = expected.name, expected.checks(first)
    if first.shape != expected.exact.shape or first.tobytes() == second.tobytes():
        return checks
    if not checks[-1].passed:
        outcome.notes.append(f"{name} differs between equal calls.")
        return checks
    again = expected.checks(second)[-1]
    if again.passed and not is_half(expected.dtype):  # 16-bit atomics round differently each time
        bound, scale = bounds.REORDERED * checks[0].bound, expected.scale or largest(first)
        again = compare(name, second, first.astype(np.float64), bound, scale, expected.frame)
    if again.passed:
        outcome.notes.append(f"{name} differs between equal calls, as sums in another order do.")
        return checks
    detail = f"in the second of two equal calls, {again.detail}"
    return [*checks, replace(again, name=f"{name} {UNREPEATABLE}", detail=detail)]


def _holds(buffer: Array, gradient: Array) -> bool:
    """Whether a buffer holds a gradient, but for a factor in each row that is applied later."""
    if buffer.shape != gradient.shape or not gradient.any():
        return False
    misfit = size = 0.0
    for part in zip(np.atleast_2d(buffer), np.atleast_2d(gradient), strict=True):
        held, wanted = (np.nan_to_num(x.astype(np.float64)) for x in part)
        along = np.vecdot(held, wanted) ** 2 / np.maximum(np.vecdot(held, held), 1e-300)
        size += float(np.vdot(wanted, wanted))
        misfit += float(np.vdot(wanted, wanted) - along.sum())
    return misfit < MISFIT**2 * size
