"""Tells an ill-conditioned input from a fault: on such an input the rounded oracle misses too."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gradgate.gpu.tensor import FLOAT32, DType
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import Precision
from gradgate.parity.compare import bounds
from gradgate.parity.compare.metric import Check
from gradgate.parity.gate.snapshot import ANY_ZERO, Snapshot, evaluate, is_real, judge
from gradgate.parity.spec.reference import Expected, Versus
from gradgate.parity.spec.rounding import Rounding, shifted_rounding

# Significant bits: of float32, of a float32 split into two tf32 operands, of bfloat16 and of FP8.
FLOAT32_BITS, SPLIT_BITS, BFLOAT16_BITS, E4M3_BITS = 24, 21, 8, 4
OPERAND_BITS = {"strict": SPLIT_BITS, "fast": BFLOAT16_BITS, "fp8": BFLOAT16_BITS}


def rounding_to(bits: int, draw: int) -> Rounding:
    """Rounding to that many significant bits, on a different grid for each `draw`."""
    return shifted_rounding(bits, draw * math.sqrt(2) % 1)


def excuse(
    checks: Sequence[Check], rounded_oracle: Callable[[int], Sequence[Check]]
) -> tuple[list[Check], list[Check]]:
    """Splits checks into those that stand and those that are excused, with their new bounds.

    `rounded_oracle(draw)` makes the same checks with the rounded oracle in the kernels' place.
    """
    left, excused = {check.name: check for check in checks if not check.passed}, []
    near = set[str]()
    for draw in range(bounds.NEAR_MISS_DRAWS):
        hopeful = left.keys() if draw < bounds.EXCUSE_DRAWS else left.keys() & near
        if not any(math.isfinite(left[name].error) for name in hopeful):
            break
        with np.errstate(all="ignore"):
            own_checks = rounded_oracle(draw)
        for own in own_checks:
            if not (check := left.get(own.name)):
                continue
            if check.error < bounds.NEAR_MISS * own.error:
                near.add(own.name)
            if check.error < (bound := bounds.excused_bound(own.error, check.bound)):
                shown = f"the rounded oracle misses {check.bound:.1e} too, with {own.error:.1e}"
                excused.append(replace(left.pop(own.name), bound=bound, detail=shown))
    return [*left.values(), *(check for check in checks if check.passed)], excused


def rounded_checks(
    snapshot: Snapshot, exact: Expected, precision: Precision, draw: int
) -> list[Check]:
    """Checks the reference in the kernel's place: in float32, and rounded as the op declares."""
    reference = snapshot.reference
    has_own_types = reference.as_stored and "dtype" not in reference.parameters
    if has_own_types or snapshot.op.endswith("moba_select"):  # codes and choices have no excuse
        return []
    declares = "rounding" in reference.parameters
    extra = {"rounding": rounding_to(OPERAND_BITS[precision], draw)} if declares else {}
    nudge = rounding_to(SPLIT_BITS if declares and precision == "strict" else FLOAT32_BITS, draw)
    inputs = {n: nudge(x.astype(FLOAT32)) if is_real(x) else x for n, x in snapshot.inputs.items()}
    own = evaluate(replace(snapshot, inputs=inputs), FLOAT32, **extra)
    written = {
        name: _stored(x.expected if isinstance(x, Versus) else x, snapshot.written[name].dtype)
        for name, x in own.items()
    }
    return judge(replace(snapshot, written=written, slack={}), exact, {}, ANY_ZERO)


def _stored(x: Array, dtype: DType) -> Array:
    """The array as a GPU stores it, with float32's denormals flushed to zero."""
    return np.where(np.abs(x) < np.finfo(FLOAT32).tiny, 0, x).astype(dtype)
