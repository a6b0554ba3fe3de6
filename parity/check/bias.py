"""Tests whether a kernel's error is systematic, as a mistake's is and rounding's is not.

A trial calls the kernel on two nearby inputs. That redraws every rounding error but hardly changes
a mistake's, so the inner product of the two errors estimates the square of the bias, whatever its
direction. Along the result itself, where a wrong constant lies, the bias is measured more finely.

Without a bias above its bound, a trial exceeds that bound at most half of the time. Trials are
independent, so a result fails only if all of them do. This sign test assumes nothing about how the
errors within a tensor are distributed or correlated.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean, median

import numpy as np
from numpy.random import Generator

from gradgate.oracle.spec.arrays import Array
from gradgate.parity.check.calling import Caller
from gradgate.parity.check.comparison import Expected, expect
from gradgate.parity.check.dtypes import is_half, roundoff
from gradgate.parity.check.op import Case, Op, Problem, UndefinedError, is_real
from gradgate.parity.compare import bounds
from gradgate.parity.compare.metric import Check

BIAS = "bias"  # the last word of such a check's name

# A nearby tensor is smaller by up to this share, and each element by up to as much again. Less
# would leave some elements in bfloat16, and so their rounding errors, as they were.
NEARBY = 1 / 16
EXPLAINED = 0.9  # the share of a bias that a constant factor must explain to be named
TYPICAL = 0.42  # the RMS of a rounding's relative error, as a share of the largest


class BrokenCallError(Exception):
    """In a trial, the kernel failed this check in a way that leaves nothing to measure."""


@dataclass
class Evidence:
    """The trials of one tensor, or of its small elements. All figures are relative to its RMS."""

    tensor: str
    small: bool
    inner: float  # the rounded oracle's error before the result is stored
    least: float  # the error of storing it; 0 in float32
    squares: list[float] = field(default_factory=list)  # of the bias
    errors: list[float] = field(default_factory=list)  # the squares of the whole error
    slopes: list[float] = field(default_factory=list)  # of the error on the result

    @property
    def bound(self) -> float:
        """The bias that is honest: a term too small to change a stored sum is always lost."""
        return max(self.inner, self._truncation(self.inner))

    @property
    def factor_bounds(self) -> list[float]:
        """The same along the result, in each trial. A kernel that rounds less is allowed less."""
        noises = (math.sqrt(max(e - s, 0)) for e, s in zip(self.errors, self.squares, strict=True))
        return [self._truncation(min(noise, self.inner)) for noise in noises]

    @property
    def scaled(self) -> bool:
        shares = np.divide(self.slopes, self.factor_bounds)
        return bool((shares > 1).all() or (shares < -1).all())

    @property
    def suspect(self) -> bool:
        return self.scaled or all(square > self.bound**2 for square in self.squares)

    @property
    def random(self) -> bool:
        """Whether most of the error changed from one input to a nearby one."""
        return not self.scaled and sum(self.squares) < sum(self.errors) / 2

    def add(self, pair: list[tuple[Array, Expected]]) -> None:
        for got, expected in pair:
            if got.shape != expected.exact.shape or not np.isfinite(got).all():
                raise BrokenCallError(expected.checks(got)[0])
        (_, first), (_, second) = pair
        mask = first.known & second.known & (np.asarray(first.small) if self.small else True)
        a, b = (mask * _excess(got, expected.exact) for got, expected in pair)
        x, y = mask * first.exact, mask * second.exact
        size = float(np.linalg.norm(x) * np.linalg.norm(y)) or math.inf
        self.squares.append(float(np.vdot(a, b)) / size)
        self.errors.append(float(np.linalg.norm(a) * np.linalg.norm(b)) / size)
        self.slopes.append(float(np.vdot(a, x)) / (float(np.vdot(x, x)) or math.inf))

    def check(self) -> Check:
        name = f"{self.tensor}{' in small elements' * self.small} {BIAS}"
        bias, slope = math.sqrt(max(median(self.squares), 0)), median(self.slopes)
        trials = f"in all {len(self.squares)} trials"
        if self.scaled and (abs(slope) > EXPLAINED * bias or min(self.squares) <= self.bound**2):
            size = "large" if slope > 0 else "small"
            detail = f"too {size} {trials}: on average {1 + slope:.4f} times the oracle's"
            return Check(name, abs(slope), median(self.factor_bounds), detail)
        return Check(name, bias, self.bound, f"the error repeated on nearby inputs {trials}")

    def _truncation(self, noise: float) -> float:
        """Return the bias of tensor cores, amplified as roundings with this much error are."""
        if not self.least:
            return bounds.FLOAT32_BIAS
        return bounds.HALF_BIAS * math.hypot(1, noise / self.least)


def find_bias(
    op: Op, case: Case, call: Caller, expected: Mapping[str, Expected], rng: Generator
) -> tuple[list[Check], set[str]]:
    """Test the `expected` tensors. Return the failures, and the tensors whose error is random."""
    evidence = [part for x in expected.values() if not x.scale for part in _parts(x)]
    for _ in range(bounds.BIAS_TRIALS):
        if not (suspects := [part for part in evidence if part.suspect]):
            break
        try:
            problem = op.draw(case, rng, call.dtype)
            pair = [_run(op, x, call) for x in (problem, _nearby(problem, rng))]
            for part in suspects:
                part.add([results[part.tensor] for results in pair])
        except UndefinedError:
            return [], set()
        except BrokenCallError as error:
            (check,) = error.args
            return [replace(check, detail=f"{check.detail} (on other values like these)")], set()
    systematic = {part.tensor for part in evidence if not part.random}
    failures = [part.check() for part in evidence if part.suspect]
    return failures, {part.tensor for part in evidence} - systematic


def _parts(expected: Expected) -> Iterator[Evidence]:
    half = is_half(expected.dtype)
    for small in [False] if expected.small is None else [False, True]:
        mask = np.asarray(expected.small) if small else True
        errors = [np.sum(mask * (x - expected.exact) ** 2) for x in expected.rounded]
        inner = fmean(errors) / (np.sum(mask * expected.exact**2) or math.inf) if half else 0
        least = TYPICAL * roundoff(expected.dtype) if half else 0
        yield Evidence(expected.name, small, math.sqrt(inner), least)


def _nearby(problem: Problem, rng: Generator) -> Problem:
    def shrunk(name: str, x: Array) -> Array:
        shares = rng.uniform(0.5, 1) + rng.random(x.shape)
        within = problem.ranges.get(name, (-math.inf, math.inf))
        return np.asarray(np.clip(x * (1 - NEARBY * shares), *within)) if is_real(x) else x

    return problem.mapped(shrunk)


def _run(op: Op, problem: Problem, call: Caller) -> dict[str, tuple[Array, Expected]]:
    problem = problem.rounded_to(call.dtype)
    results = call(problem)
    for check in results.failures:
        raise BrokenCallError(check)
    expected = expect(op, problem, results.tensors, call.dtype, draws=0)
    return {name: (x, expected[name]) for name, x in results.tensors.items()}


def _excess(got: Array, exact: Array) -> Array:
    """Return the error beyond the best possible result's, which may itself have a sign."""
    return got.astype(np.float64) - exact.astype(got.dtype).astype(np.float64)
