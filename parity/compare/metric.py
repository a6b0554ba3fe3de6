"""Measures a tensor's error against the oracle's, and checks it against a bound."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from gradgate.gpu.tensor import BFLOAT16
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.compare.error_map import ErrorMap, map_errors
from gradgate.parity.compare.kinds import MODEL
from gradgate.parity.compare.position import Frame, Position, coordinates_at, plain_names

# The 16-bit types' significant bits, and `frexp`'s exponent for their smallest normal number.
HALVES = {BFLOAT16: (8, -125), np.dtype(np.float16): (11, -13)}
EXPONENT_BITS = np.uint64(0x7FF << 52)

# The scale of a tensor that must be all zero.
LEAST_SCALE = float(np.finfo(np.float32).tiny)

# A tensor's frame, or a function that makes it, which is called only if the check fails.
Framing = Frame | Callable[[], Frame] | None


class Origin(NamedTuple):
    """The op call that produced a tensor. Unknown fields are empty."""

    op: str
    call: int  # its number in the program
    phase: str
    step: str = ""
    layer: str = ""
    unchecked: str = ""  # what it reads from an earlier op that no reference has checked

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.step, f"call {self.call} ({self.phase})", self.layer)))


@dataclass(frozen=True)
class Check:
    """One tensor's error and bound. `detail` says where it is worst, or why it was not measured.

    `worst` is the worst element's index. Only a failed check has an `error_map`. A `void` one fails
    through no fault of the tensor: its reference is not finite, or both are all zero.
    """

    name: str
    error: float
    bound: float
    detail: str = ""
    worst: tuple[int, ...] | None = None
    error_map: ErrorMap | None = field(default=None, repr=False, compare=False)
    void: bool = False
    origin: Origin | None = None

    @property
    def passed(self) -> bool:
        return self.error < self.bound or self.error == 0  # false for NaN

    @property
    def share(self) -> float:
        """The error as a multiple of its bound."""
        if self.error == 0:
            return 0
        return self.error / self.bound if math.isfinite(self.error) and self.bound else math.inf

    def full_name(self, kind: str) -> str:
        """Return its name in reports, where every kind but MODEL is a prefix."""
        return self.name if kind == MODEL else f"{kind} {self.name}"


def to_bfloat16(x: Array) -> Array:
    """Round to bfloat16, but keep the dtype."""
    return x.astype(BFLOAT16).astype(x.dtype)


def largest(x: Array) -> float:
    return float(np.abs(x).max())


def compare(
    name: str, got: Array, expected: Array, bound: float, scale: float = 0, frame: Framing = None
) -> Check:
    """Check max|got - expected| / max|expected|, or over `scale` if one is given.

    If `got` is bfloat16 or float16, the half unit in the last place that storing it costs is not
    counted. With a `frame`, a failure's detail names the axes.
    """
    if failed := _unmeasurable(name, got, expected, bound, scale, frame):
        return failed
    scale = scale or largest(expected)
    if not scale:
        detail = "the oracle's value is all zero, which tests nothing"
        return Check(name, math.inf, bound, detail, void=not got.any())

    errors = _absolute_error(got, expected)
    element = int(errors.argmax())
    error, worst = float(errors.flat[element]) / scale, _index(element, expected.shape)
    error_map, matrix = None, None
    if error and not error < bound:
        frame = frame() if callable(frame) else frame
        error_map = _error_map(errors, scale * bound, frame)
        matrix = frame and frame.as_matrix(errors.shape)

    width = matrix.shape[1] if matrix else expected.shape[-1] if expected.ndim else 1
    row_scales = np.abs(expected.reshape(-1, width)).max(axis=1)
    with np.errstate(all="ignore"):
        row_errors = errors.reshape(-1, width).max(axis=1) / np.where(row_scales, row_scales, scale)
    row = int(row_errors.argmax())
    values = f"is {float(got[worst]):.7g}, expected {float(expected[worst]):.7g}"
    off = f"is off by {row_errors[row]:.1e} of its largest value"
    if matrix and error_map:
        detail = f"worst element at {error_map.position}" if worst else "the value"
        detail += f" {values}"
        if matrix.rows:
            detail += f"; worst row at {Position(coordinates_at(matrix.rows, row))} {off}"
    else:
        detail = (
            f"shape {list(expected.shape)}; worst element {list(worst)} {values}; "
            f"worst row {list(_index(row, expected.shape[:-1]))} {off}"
        )
    return Check(name, error, bound, detail, worst, error_map)


def compare_direction(
    name: str, got: Array, expected: Array, bound: float, scale: float = 0
) -> Check:
    """Check 1 - cosine or, given a `scale`, how far `got` would turn a vector of that size."""
    if failed := _unmeasurable(name, got, expected, math.sqrt(2 * bound), scale, None):
        return replace(failed, bound=bound)
    a, b = got.astype(np.float64).ravel(), expected.ravel()
    if scale:
        check = Check(name, (largest(got) / scale) ** 2 / 2, bound, "zero by structure")
    elif lengths := float(np.linalg.norm(a) * np.linalg.norm(b)):
        cosine = float(a @ b) / lengths
        check = Check(name, max(1 - cosine, 0), bound, f"cosine {cosine:.6f}")
    elif b.any():  # it has nothing of the oracle's direction, like one at a right angle
        check = Check(name, 1, bound, "all zero, unlike the oracle's")
    else:
        return Check(name, math.inf, bound, "the oracle's value is all zero", void=True)
    if check.passed:
        return check
    # An element counts as wrong if that error in all of them could turn the tensor too far.
    typical, errors = scale or float(np.sqrt(np.mean(b**2))), _absolute_error(got, expected)
    error_map = _error_map(errors, typical * math.sqrt(bound * max(2 - bound, 0)), None)
    return replace(check, worst=_index(int(errors.argmax()), errors.shape), error_map=error_map)


def compare_all(
    got: Mapping[str, Array],
    expected: Mapping[str, Array],
    bound: float | Mapping[str, float],
    scales: Mapping[str, float] | None = None,
    measure: Callable[[str, Array, Array, float, float], Check] = compare,
) -> list[Check]:
    """Compare tensors by name, with one bound or each its own. One that a side lacks fails."""
    limits = bound if isinstance(bound, Mapping) else dict.fromkeys([*expected, *got], bound)
    checks = [
        measure(name, got[name], wanted, limits[name], (scales or {}).get(name, 0))
        if name in got
        else Check(name, math.inf, limits[name], "missing")
        for name, wanted in expected.items()
    ]
    extra = (name for name in got if name not in expected)
    return checks + [
        Check(x, math.inf, limits.get(x, 0), "the oracle has no such tensor") for x in extra
    ]


def _absolute_error(got: Array, expected: Array) -> Array:
    """Return |got - expected|, less what storing the result in 16 bits costs."""
    errors = got.astype(np.float64)
    np.abs(np.subtract(errors, expected, out=errors), out=errors)
    if got.dtype in HALVES:
        digits, least = HALVES[got.dtype]
        half_unit = np.array(expected, np.float64)
        bits = half_unit.view(np.uint64)
        bits &= EXPONENT_BITS  # which leaves the power of two below each value
        np.maximum(half_unit, 2.0 ** (least - 1), out=half_unit, where=expected != 0)  # subnormals
        half_unit *= 2.0**-digits
        np.maximum(np.subtract(errors, half_unit, out=errors), 0, out=errors)
    return errors


def _error_map(errors: Array, allowed: float, frame: Frame | None) -> ErrorMap:
    with np.errstate(all="ignore"):
        shares = np.minimum(errors / max(allowed, sys.float_info.min), sys.float_info.max)
    shares = np.where(np.isfinite(errors), shares, np.inf)
    return map_errors(shares, frame or Frame(plain_names(errors.shape)))


def _unmeasurable(
    name: str, got: Array, expected: Array, bound: float, scale: float, frame: Framing
) -> Check | None:
    """Return a failed check if the shapes differ or a value is not finite."""
    if got.shape != expected.shape:
        detail = f"shape {list(got.shape)}, expected {list(expected.shape)}"
        return Check(name, math.inf, bound, detail)
    void = not np.isfinite(expected).all()
    side, bad = "", ~np.isfinite(got)
    if not bad.any():
        if not void:
            return None
        side, bad = "the oracle's value: ", ~np.isfinite(expected)
    first, error_map = _index(int(bad.argmax()), bad.shape), None
    frame = frame() if callable(frame) else frame
    if not void:
        error_map = _error_map(
            _absolute_error(got, expected), bound * (scale or largest(expected)), frame
        )
    place = frame.position(bad.shape, first) if frame and first else list(first)
    some = f"{bad.sum()} of {bad.size} elements are not finite, the first at {place}"
    detail = side + (some if first else "not finite")
    return Check(name, math.inf, bound, detail, first, error_map, void)


def _index(flat: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(flat, shape))
