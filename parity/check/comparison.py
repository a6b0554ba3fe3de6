"""Compares a kernel's results with the oracle's, by the gate's metric and bounds."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.parity.check.calling import Results
from gradgate.parity.check.dtypes import Dtype, is_half, shifted_grids
from gradgate.parity.check.op import Op, Problem
from gradgate.parity.compare import bounds
from gradgate.parity.compare.metric import Check, compare, largest
from gradgate.parity.compare.position import Frame, Tokens

# A row that is this many times smaller than its tensor is measured on a scale that much finer.
# Any finer, and float32's own error would show in rows that are small through cancellation.
MAGNIFICATIONS = 4, 16
FAINTEST_ELEMENT = 1e-6  # of the largest element; a softmax's far tail may underflow

# The gate rounds its oracle exactly where its kernels do, so one draw serves. Another kernel's
# errors are independent of the oracle's, and in a small case one draw can be far from typical.
DRAWS = 2 * bounds.COSINE_DRAWS


def compare_results(op: Op, problem: Problem, results: Results, dtype: Dtype) -> list[Check]:
    """Check each output and gradient, as a whole and in its small parts. Faults come last."""
    checks = [Check(name, math.inf, bounds.GATE, why) for name, why in results.faults.items()]
    if "forward" in results.faults:
        return checks
    problem = op.adopt_choices(problem, results.tensors, dtype)
    exact = op.oracle(problem)
    grids = shifted_grids(dtype, DRAWS) if op.rounds and is_half(dtype) else []
    rounded = [op.oracle(problem, rounding) for rounding in grids]
    positions = problem.oracle_only.get("positions")
    tokens = None if positions is None else Tokens(positions, problem.oracle_only.get("chunk", 0))

    measured = []
    for name, got in results.tensors.items():
        wanted, frame = exact[name], Frame(op.axes(name), tokens)
        if is_half(got.dtype) and got.dtype != dtype:
            got = got.astype(np.float32)  # a rounding that nobody asked for is an error like any
        scale = max(largest(exact[x]) for x in problem.gradients) if name in problem.zeros else 0
        measures: list[Callable[..., Check]] = [partial(compare, name, scale=scale)]
        if problem.by_row and wanted.ndim > 1 and got.shape == wanted.shape and not scale:
            measures.append(partial(_compare_small_rows, name))
        if name in problem.small and got.shape == wanted.shape:
            measures.append(partial(_compare_small_elements, name, problem.small[name]))
        for measure in measures:
            errors = [measure(x[name].astype(got.dtype), wanted, math.inf).error for x in rounded]
            bound = bounds.rounded_op_bound(max(errors, default=0))
            check = measure(got, wanted, bound, frame=frame)
            measured.append(check if check.passed else _with_factor(check, got, wanted))
            if not check.passed:
                break
    return measured + checks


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
    name: str, mask: Array, got: Array, wanted: Array, bound: float, frame: Frame | None = None
) -> Check:
    small = _only(mask, wanted)
    scale = max(largest(small), FAINTEST_ELEMENT * largest(wanted))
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
