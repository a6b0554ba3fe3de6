"""Holds a kernel's answer to the oracle, with the gate's metric and bounds."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.parity.check.calling import Answer
from gradgate.parity.check.cases import Problem
from gradgate.parity.check.dtypes import Dtype, is_half, shifted_grids
from gradgate.parity.check.ops import Op
from gradgate.parity.compare import bounds
from gradgate.parity.compare.metric import Check, compare, largest
from gradgate.parity.compare.position import Frame, Tokens

# A row that is this many times smaller than its tensor is measured on a scale that much finer.
# Any finer, and float32's own error would show in rows that are small through cancellation.
MAGNIFICATIONS = 4, 16
FAINTEST_REST = 1e-6  # of the largest element; a softmax's far tail may underflow

# The gate rounds its oracle exactly where its kernels do, so one draw serves. Another kernel's
# errors are independent of the oracle's, and in a small case one draw can be far from typical.
DRAWS = 2 * bounds.COSINE_DRAWS


def judge(op: Op, problem: Problem, answer: Answer, dtype: Dtype) -> list[Check]:
    """Outputs, then gradients, each as a whole and in its small parts. Then the faults."""
    checks = [Check(name, math.inf, bounds.GATE, why) for name, why in answer.faults.items()]
    if "forward" in answer.faults:
        return checks
    problem = op.settle(problem, answer.tensors, dtype)
    exact = op.oracle(problem)
    grids = shifted_grids(dtype, DRAWS) if op.rounds and is_half(dtype) else []
    rounded = [op.oracle(problem, rounding) for rounding in grids]
    positions = problem.hidden.get("positions")
    tokens = None if positions is None else Tokens(positions, problem.hidden.get("chunk", 0))

    measured = []
    for name, got in answer.tensors.items():
        wanted, frame = exact[name], Frame(op.axes(name), tokens)
        if is_half(got.dtype) and got.dtype != dtype:
            got = got.astype(np.float32)  # a rounding that nobody asked for is an error like any
        scale = max(largest(exact[x]) for x in problem.gradients) if name in problem.zeros else 0
        measures: list[Callable[..., Check]] = [partial(compare, name, scale=scale)]
        if problem.by_row and wanted.ndim > 1 and got.shape == wanted.shape and not scale:
            measures.append(partial(_compare_small_rows, f"{name} in small rows"))
        if name in problem.rest and got.shape == wanted.shape:
            measures.append(partial(_compare_rest, f"{name} in small elements", problem.rest[name]))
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
    """Beside large rows, a small one could be wholly wrong and stay within the bound."""
    sizes, checks = np.abs(wanted).max(axis=-1, keepdims=True), []
    for magnification in MAGNIFICATIONS:
        scale = largest(sizes) / magnification
        small = sizes <= scale
        checks.append(compare(name, _only(small, got), _only(small, wanted), bound, scale, frame))
    return max(checks, key=lambda check: check.error)


def _compare_rest(
    name: str, rest: Array, got: Array, wanted: Array, bound: float, frame: Frame | None = None
) -> Check:
    small = _only(rest, wanted)
    scale = max(largest(small), FAINTEST_REST * largest(wanted))
    return compare(name, _only(rest, got), small, bound, scale, frame)


def _only(where: Array, x: Array) -> Array:
    """Zero elsewhere, in the dtype whose rounding `compare` allows for."""
    return np.where(where, x, x.dtype.type(0))


def _with_factor(check: Check, got: Array, wanted: Array) -> Check:
    """Says so if a constant factor explains the failure."""
    if not math.isfinite(check.error) or wanted.size == 1 or not wanted.any():
        return check
    factor = float(np.vdot(got.astype(np.float64), wanted) / np.vdot(wanted, wanted))
    if not got.any():
        return replace(check, detail=f"all zero; {check.detail}")
    if compare(check.name, got, wanted * factor, min(check.bound, check.error / 16)).passed:
        return replace(check, detail=f"{factor:.4g} times the oracle's; {check.detail}")
    return check
