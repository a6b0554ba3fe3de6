"""How a tensor is compared with the oracle's."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from gpu.tensor import BFLOAT16
from oracle.spec.arrays import Array


@dataclass(frozen=True)
class Check:
    """One tensor against its bound. `detail` says where it is worst, or why it has no error."""

    name: str
    error: float
    bound: float
    detail: str = ""

    @property
    def passed(self) -> bool:
        return self.error < self.bound  # false for NaN

    @property
    def share(self) -> float:
        """How much of its bound the error uses."""
        return self.error / self.bound if math.isfinite(self.error) and self.bound else math.inf


def to_bfloat16(x: Array) -> Array:
    """Rounded to bfloat16, but kept in its own type."""
    return x.astype(BFLOAT16).astype(x.dtype)


def largest(x: Array) -> float:
    return float(np.abs(x).max())


def compare(name: str, got: Array, expected: Array, bound: float, scale: float = 0) -> Check:
    """max|got - expected| / max|expected|, or over `scale` if one is given.

    If `got` is bfloat16, the half unit in the last place that storing it costs is not counted.
    """
    if flaw := _flaw(got, expected):
        return Check(name, math.inf, bound, flaw)
    scale = scale or largest(expected)
    if not scale:
        return Check(name, math.inf, bound, "the oracle's value is all zero, which tests nothing")

    width = expected.shape[-1] if expected.ndim else 1
    wanted, values = expected.reshape(-1, width), got.reshape(-1, width).astype(np.float64)
    miss = np.abs(values - wanted)
    if got.dtype == BFLOAT16:
        half_unit = np.ldexp(np.abs(np.sign(wanted), dtype=np.float64), np.frexp(wanted)[1] - 9)
        miss = np.maximum(miss - half_unit, 0)

    element = int(miss.argmax())
    row_scales = np.abs(wanted).max(axis=1)
    with np.errstate(over="ignore"):
        row_errors = miss.max(axis=1) / np.where(row_scales > 0, row_scales, scale)
    row = int(row_errors.argmax())
    detail = (
        f"shape {list(expected.shape)}; worst element {_index(element, expected.shape)} is "
        f"{values.flat[element]:.7g}, expected {wanted.flat[element]:.7g}; worst row "
        f"{_index(row, expected.shape[:-1])} is off by {row_errors[row]:.1e} of its largest value"
    )
    return Check(name, float(miss.flat[element]) / scale, bound, detail)


def compare_direction(
    name: str, got: Array, expected: Array, bound: float, scale: float = 0
) -> Check:
    """1 - cosine. Given a `scale`, the angle by which `got` would turn a vector of that size."""
    if flaw := _flaw(got, expected):
        return Check(name, math.inf, bound, flaw)
    if scale:
        return Check(name, (largest(got) / scale) ** 2 / 2, bound, "zero by structure")
    a, b = got.astype(np.float64).ravel(), expected.ravel()
    lengths = float(np.linalg.norm(a) * np.linalg.norm(b))
    if not lengths:
        return Check(name, math.inf, bound, "all zero, here or in the oracle")
    cosine = float(a @ b) / lengths
    return Check(name, max(1 - cosine, 0), bound, f"cosine {cosine:.6f}")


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


def _flaw(got: Array, expected: Array) -> str:
    if got.shape != expected.shape:
        return f"shape {list(got.shape)}, expected {list(expected.shape)}"
    for side, array in (("", got), ("the oracle's value: ", expected)):
        if (bad := ~np.isfinite(array)).any():
            first = _index(int(bad.argmax()), array.shape)
            return f"{side}{bad.sum()} of {bad.size} elements are not finite, the first at {first}"
    return ""


def _index(flat: int, shape: tuple[int, ...]) -> list[int]:
    return [int(i) for i in np.unravel_index(flat, shape)] if shape else []
