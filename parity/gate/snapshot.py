"""One call of an op as it really ran, and its comparison with the op's reference."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
from gradgate.parity.spec.reference import Expected, Reference, Versus

BLOCK_ELEMENTS = 1 << 17  # of the rows that a sum over all tokens widens at a time
ANY_ZERO = ("*",)  # for inputs that nobody chose, which may make any result zero
CODES = "_codes"  # ends the name of a result's FP8


@dataclass(frozen=True)
class Snapshot:
    """One call's inputs from before it ran, and what it wrote but for the results `left_out`.

    Both are the entries of `sample`, on the axes that have these `labels`. With `outliers` among
    them, the ordinary rows are also compared by themselves. A result's FP8 is decoded, and has the
    `slack` that storing it costs.
    """

    reference: Reference
    inputs: dict[str, Any]
    written: dict[str, Array]
    labels: Mapping[str, list[str]]
    sample: sampling.Sample
    location: Location
    left_out: frozenset[str] = frozenset()
    outliers: bool = False
    slack: Mapping[str, Array] = field(default_factory=dict)

    @property
    def op(self) -> str:
        return self.location.origin.op

    @property
    def arrays(self) -> list[Array]:
        return [x for x in (*self.inputs.values(), *self.written.values()) if is_array(x)]

    def framing(self, name: str) -> Framing:
        """What the axes of a result, or of a part of one, mean."""
        labels = self.labels[name.partition("[")[0].partition(".")[0]]
        return partial(self.location.frame, name, labels, self.sample)


def is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray)


def is_real(x: Any) -> bool:
    return is_array(x) and (x.dtype.kind == "f" or x.dtype == BFLOAT16)


def evaluate(snapshot: Snapshot, dtype: DTypeLike = np.float64, **extra: Any) -> Expected:
    """Calls the op's reference on the call's inputs, converted to `dtype`."""
    reference, results = snapshot.reference, dict[str, Any]()

    def converted(x: Any) -> Any:
        return x.astype(dtype) if is_real(x) and not reference.as_stored else x

    special = {"written": snapshot.written, "dtype": dtype}
    extra |= {name: x for name, x in special.items() if name in reference.parameters}
    with np.errstate(all="ignore"):  # the comparison reports whatever is not finite
        for block in _blocks(snapshot):
            so_far = results and results | {"accumulate": True}
            inputs = {name: converted(x) for name, x in block.items()} | so_far
            computed = reference.function(**inputs, **extra)
            results = {name: x for name, x in computed.items() if name not in snapshot.left_out}
    return _as_written(snapshot, results)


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
        label, whole, frame = f"{snapshot.op}.{name}", expected[name], snapshot.framing(name)
        if not isinstance(whole, Versus):
            whole = Versus(whole, bounds.GATE)
        scale = whole.scale or _scale(label, whole.expected, expected, zeros, snapshot.outliers)
        got = written[name] if whole.got is None else whole.got
        if (slack := snapshot.slack.get(name)) is not None:
            got = np.clip(np.nan_to_num(whole.expected), got - slack, got + slack)
        views: list[tuple[str, float, list[Any]]] = [
            (label, scale, [got, whole.expected, calibration.get(name)])
        ]
        if snapshot.outliers and whole is not expected[name]:
            views += _ordinary_rows(*views[0])
        for title, own_scale, (result, wanted, alone) in views:
            bound = whole.bound
            if alone is not None:
                error = compare(title, alone.astype(got.dtype), wanted, np.inf, own_scale).error
                bound = bounds.rounded_op_bound(error)
            checks.append(compare(title, result, wanted, bound, own_scale, frame))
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


def _as_written(snapshot: Snapshot, results: dict[str, Any]) -> Expected:
    """A result that is written in FP8 is expected under that name too, or only."""
    for name in list(results):
        if name + CODES in snapshot.written:
            results[name + CODES] = results[name]
        if (
            name + CODES in snapshot.written.keys() | snapshot.left_out
            and name not in snapshot.written
        ):
            del results[name]
    return results


def _blocks(snapshot: Snapshot) -> Iterator[dict[str, Any]]:
    """The inputs whole or, where only sums over independent rows are wanted, in blocks of rows."""
    inputs, reference = snapshot.inputs, snapshot.reference
    by_row = [name for name, labels in snapshot.labels.items() if labels[:1] == ["S"]]
    rows = {name: x for name, x in inputs.items() if name in by_row and is_array(x)}
    if reference.as_stored or not rows or not snapshot.written.keys() <= set(reference.sums):
        yield inputs
        return
    widest = max(rows.values(), key=np.size)
    height = max(BLOCK_ELEMENTS * len(widest) // widest.size, 1)
    for first in range(0, len(widest), height):
        yield inputs | {name: x[first : first + height] for name, x in rows.items()}


def _split(snapshot: Snapshot, results: Mapping[str, Any]) -> dict[str, Any]:
    """Splits each stacked array into its parts, and leaves each `Versus` whole."""
    split: dict[str, Any] = {name: x for name, x in results.items() if isinstance(x, Versus)}
    for name, x in results.items():
        if not isinstance(x, Versus):
            labels = snapshot.labels.get(name, [])
            split.update(sampling.parts(name, x, labels, snapshot.sample.geometry))
    return split


def _scale(
    label: str, wanted: Array, expected: Mapping[str, Any], zeros: Sequence[str], real: bool
) -> float:
    """A result's scale, or 0 for its own largest value. A declared zero's is the op's largest.

    In a `real` step, a result may also be float64's noise, or so small that float32 loses it.
    """
    if not any(fnmatchcase(label, pattern) for pattern in zeros) or (wanted.any() and not real):
        return 0
    arrays = (x.expected if isinstance(x, Versus) else x for x in expected.values())
    most = max(bounds.UNDERFLOW if real else sys.float_info.min, *map(largest, arrays))
    own = largest(wanted)
    return max(own, bounds.UNDERFLOW) if own > bounds.ORACLE_NOISE * most else most


def _ordinary_rows(
    label: str, scale: float, arrays: list[Any]
) -> list[tuple[str, float, list[Any]]]:
    """The same comparison with the outlying rows set to zero, if there are any."""
    got, wanted, _ = arrays
    if wanted.ndim < 2 or got.shape != wanted.shape or not is_real(got):
        return []
    sizes = np.abs(wanted).max(axis=tuple(range(1, wanted.ndim)), keepdims=True)
    if not sizes.any() or not np.isfinite(sizes).all():
        return []
    ordinary = sizes <= bounds.ORDINARY_ROW * np.median(sizes[sizes > 0])
    if ordinary.all():
        return []
    own = max(float(sizes[ordinary].max()), bounds.FAINTEST_ROWS * scale)
    kept = [None if x is None else np.where(ordinary, x, x.dtype.type(0)) for x in arrays]
    return [(f"{label} in ordinary rows", own, kept)]
