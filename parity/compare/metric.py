"""How a tensor is compared with the oracle's."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from gradgate.gpu.tensor import BFLOAT16
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.compare.damage import Damage, survey
from gradgate.parity.compare.position import Frame, Position, coordinates_at, plain_names

# The 16-bit types' significant bits, and `frexp`'s exponent for their smallest normal number.
HALVES = {BFLOAT16: (8, -125), np.dtype(np.float16): (11, -13)}

# The scale of a tensor that must be all zero.
LEAST_SCALE = float(np.finfo(np.float32).tiny)

# A function is called only if the check fails.
Framing = Frame | Callable[[], Frame] | None


class Origin(NamedTuple):
    """The call of an op that made a tensor. What is not known is empty."""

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
    """One tensor against its bound. `detail` says where it is worst, or why it has no error.

    `worst` is the worst element's index. Only a check that fails has `damage`. A `void` one fails
    through no fault of the tensor: its reference is not finite, or both are all zero.
    """

    name: str
    error: float
    bound: float
    detail: str = ""
    worst: tuple[int, ...] | None = None
    damage: Damage | None = field(default=None, repr=False, compare=False)
    void: bool = False
    origin: Origin | None = None

    @property
    def passed(self) -> bool:
        return self.error < self.bound or self.error == 0  # false for NaN

    @property
    def share(self) -> float:
        """How much of its bound the error uses."""
        if self.error == 0:
            return 0
        return self.error / self.bound if math.isfinite(self.error) and self.bound else math.inf


def to_bfloat16(x: Array) -> Array:
    """Rounded to bfloat16, but kept in its own type."""
    return x.astype(BFLOAT16).astype(x.dtype)


def largest(x: Array) -> float:
    return float(np.abs(x).max())


def compare(
    name: str, got: Array, expected: Array, bound: float, scale: float = 0, frame: Framing = None
) -> Check:
    """max|got - expected| / max|expected|, or over `scale` if one is given.

    If `got` is bfloat16 or float16, the half unit in the last place that storing it costs is not
    counted. With a `frame`, a failure's detail names places in its words.
    """
    if flawed := _flawed(name, got, expected, bound, scale, frame):
        return flawed
    scale = scale or largest(expected)
    if not scale:
        detail = "the oracle's value is all zero, which tests nothing"
        return Check(name, math.inf, bound, detail, void=not got.any())

    miss = _miss(got, expected)
    element = int(miss.argmax())
    error, worst = float(miss.flat[element]) / scale, _index(element, expected.shape)
    damage, sheet = None, None
    if error and not error < bound:
        frame = frame() if callable(frame) else frame
        damage, sheet = _survey(miss, scale * bound, frame), frame and frame.sheet(miss.shape)

    width = sheet.shape[1] if sheet else expected.shape[-1] if expected.ndim else 1
    row_scales = np.abs(expected.reshape(-1, width)).max(axis=1)
    with np.errstate(all="ignore"):
        row_errors = miss.reshape(-1, width).max(axis=1) / np.where(row_scales, row_scales, scale)
    row = int(row_errors.argmax())
    values = f"is {float(got[worst]):.7g}, expected {float(expected[worst]):.7g}"
    off = f"is off by {row_errors[row]:.1e} of its largest value"
    if sheet and damage:
        detail = f"worst element at {damage.position} {values}" if worst else f"the value {values}"
        if sheet.rows:
            detail += f"; worst row at {Position(coordinates_at(sheet.rows, row))} {off}"
    else:
        detail = (
            f"shape {list(expected.shape)}; worst element {list(worst)} {values}; "
            f"worst row {list(_index(row, expected.shape[:-1]))} {off}"
        )
    return Check(name, error, bound, detail, worst, damage)


def compare_direction(
    name: str, got: Array, expected: Array, bound: float, scale: float = 0
) -> Check:
    """1 - cosine. Given a `scale`, the angle by which `got` would turn a vector of that size."""
    if flawed := _flawed(name, got, expected, math.sqrt(2 * bound), scale, None):
        return replace(flawed, bound=bound)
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
    typical, miss = scale or float(np.sqrt(np.mean(b**2))), _miss(got, expected)
    damage = _survey(miss, typical * math.sqrt(bound * max(2 - bound, 0)), None)
    return replace(check, worst=_index(int(miss.argmax()), miss.shape), damage=damage)


def compare_all(
    got: Mapping[str, Array],
    expected: Mapping[str, Array],
    bound: float,
    scales: Mapping[str, float] | None = None,
    measure: Callable[[str, Array, Array, float, float], Check] = compare,
) -> list[Check]:
    """By name. A tensor that only one side has fails."""
    checks = [
        measure(name, got[name], wanted, bound, (scales or {}).get(name, 0))
        if name in got
        else Check(name, math.inf, bound, "missing")
        for name, wanted in expected.items()
    ]
    extra = [name for name in got if name not in expected]
    return checks + [
        Check(name, math.inf, bound, "the oracle has no such tensor") for name in extra
    ]


def _miss(got: Array, expected: Array) -> Array:
    """|got - expected|, less what storing the result in 16 bits costs."""
    miss = np.abs(got.astype(np.float64) - expected)
    if got.dtype in HALVES:
        digits, least = HALVES[got.dtype]
        exponent = np.maximum(np.frexp(expected)[1], least)  # subnormals share one unit
        half_unit = np.ldexp((expected != 0).astype(np.float64), exponent - digits - 1)
        miss = np.maximum(miss - half_unit, 0)
    return np.asarray(miss)


def _survey(miss: Array, allowed: float, frame: Frame | None) -> Damage:
    with np.errstate(all="ignore"):
        shares = np.minimum(miss / max(allowed, sys.float_info.min), sys.float_info.max)
    return survey(
        np.where(np.isfinite(miss), shares, np.inf), frame or Frame(plain_names(miss.shape))
    )


def _flawed(
    name: str, got: Array, expected: Array, bound: float, scale: float, frame: Framing
) -> Check | None:
    """The failed check of a tensor whose error cannot be measured."""
    if got.shape != expected.shape:
        detail = f"shape {list(got.shape)}, expected {list(expected.shape)}"
        return Check(name, math.inf, bound, detail)
    void = not np.isfinite(expected).all()
    side, bad = "", ~np.isfinite(got)
    if not bad.any():
        if not void:
            return None
        side, bad = "the oracle's value: ", ~np.isfinite(expected)
    first, damage = _index(int(bad.argmax()), bad.shape), None
    frame = frame() if callable(frame) else frame
    if not void:
        damage = _survey(_miss(got, expected), bound * (scale or largest(expected)), frame)
    place = frame.position(bad.shape, first) if frame and first else list(first)
    some = f"{bad.sum()} of {bad.size} elements are not finite, the first at {place}"
    detail = side + (some if first else "not finite")
    return Check(name, math.inf, bound, detail, first, damage, void)


def _index(flat: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(flat, shape)) if shape else ()
