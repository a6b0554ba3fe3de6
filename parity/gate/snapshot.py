"""One call of an op as it really ran, and its comparison with the op's reference."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gradgate.gpu.tensor import BFLOAT16
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.compare import bounds, sampling
from gradgate.parity.compare.metric import Check, Framing, compare, largest
from gradgate.parity.gate.locations import Location
from gradgate.parity.ops import REFERENCES
from gradgate.parity.spec.reference import Expected, Versus


@dataclass(frozen=True)
class Snapshot:
    """One call's inputs from before it ran, and what it wrote."""

    op: str
    inputs: dict[str, Any]
    written: dict[str, Array]
    labels: Callable[[str], list[str]]
    geometry: sampling.HeadLayout
    location: Location

    def framing(self, name: str) -> Framing:
        """What the axes of a result, or of a part of one, mean."""
        labels = self.labels(name.partition("[")[0].partition(".")[0])
        return partial(self.location.frame, name, labels, self.geometry)


def is_real(x: Any) -> bool:
    return isinstance(x, np.ndarray) and (x.dtype.kind == "f" or x.dtype == BFLOAT16)


def evaluate(snapshot: Snapshot, dtype: DTypeLike = np.float64, **extra: Any) -> Expected:
    """Calls the op's reference on the call's inputs, converted to `dtype`."""
    reference = REFERENCES[snapshot.op]

    def converted(x: Any) -> Any:
        return x.astype(dtype) if is_real(x) and not reference.as_stored else x

    if "written" in reference.parameters:
        extra["written"] = snapshot.written
    with np.errstate(all="ignore"):  # the comparison reports whatever is not finite
        inputs = {name: converted(x) for name, x in snapshot.inputs.items()}
        return reference.function(**inputs, **extra)


def judge(
    snapshot: Snapshot, exact: Expected, rounded: Expected, zeros: Sequence[str] = ()
) -> list[Check]:
    """Compares what the call wrote with `exact`. Results in `rounded` take their bound from it.

    `zeros` are patterns of the "op.result" names that may be zero by structure.
    """
    expected, written = _split(snapshot, exact), _split(snapshot, snapshot.written)
    calibration = _split(snapshot, rounded)
    checks = [
        Check(f"{snapshot.op}.{name}", np.inf, bounds.GATE, "only one side has this result")
        for name in sorted(expected.keys() ^ written.keys())
    ]
    for name in (name for name in expected if name in written):
        label, got, wanted = f"{snapshot.op}.{name}", written[name], expected[name]
        if not isinstance(wanted, Versus):
            wanted = Versus(wanted, bounds.GATE)
        if not wanted.scale:
            wanted = wanted._replace(scale=_scale(label, wanted.expected, expected, zeros))
        if name in calibration:
            alone = calibration[name].astype(got.dtype)
            error = compare(label, alone, wanted.expected, np.inf, wanted.scale).error
            wanted = wanted._replace(bound=bounds.rounded_op_bound(error))
        got = got if wanted.got is None else wanted.got
        frame = snapshot.framing(name)
        checks.append(compare(label, got, wanted.expected, wanted.bound, wanted.scale, frame))
    # If NaN has reached one of the expected results, the others mean nothing either.
    spoilt = any(check.void and check.worst is not None for check in checks)
    return [
        replace(
            check,
            detail=f"{snapshot.location.origin}; {check.detail}",
            void=check.void or (spoilt and not check.passed),
            origin=snapshot.location.origin,
        )
        for check in checks
    ]


def _split(snapshot: Snapshot, results: Mapping[str, Any]) -> dict[str, Any]:
    """Splits each stacked array into its parts, and leaves each `Versus` whole."""
    split: dict[str, Any] = {name: x for name, x in results.items() if isinstance(x, Versus)}
    for name, x in results.items():
        if not isinstance(x, Versus):
            split.update(sampling.parts(name, x, snapshot.labels(name), snapshot.geometry))
    return split


def _scale(label: str, wanted: Array, expected: Mapping[str, Any], zeros: Sequence[str]) -> float:
    """The scale of a declared zero, which is the op's largest result. For any other it is 0."""
    if wanted.any() or not any(fnmatchcase(label, pattern) for pattern in zeros):
        return 0
    arrays = (x.expected if isinstance(x, Versus) else x for x in expected.values())
    return max(sys.float_info.min, *map(largest, arrays))
