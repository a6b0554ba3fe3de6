"""Lists the cases of a check: the op's own, and those that every op gets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.check.layouts import LAYOUTS
from gradgate.parity.check.limits import Limits
from gradgate.parity.check.op import MOST_ELEMENTS, PLAIN, Case, Op
from gradgate.parity.check.real_sizes import REAL

AGAIN = "new values in an earlier shape"  # which a kernel that caches by shape gets wrong


def list_cases(op: Op, limits: Limits, strided: bool, real: Sequence[dict[str, int]]) -> list[Case]:
    """Return the op's cases, a typical one again in other ways, and those at `real` sizes."""
    cases = op.cases(limits)
    typical = typical_cases(cases)[0]
    cases += [replace(typical, values=values) for values in (AGAIN, *LAYOUTS * strided)]
    large = [op.fit(Case(sizes, REAL), limits) for sizes in real]
    for case in large:
        if op.elements(op.period(case.sizes)) > MOST_ELEMENTS:
            raise GradgateError(f"Even a sample of this case is too large to check: {case.name}.")
    return list({case.name: case for case in cases + large}.values())


def typical_cases(cases: Sequence[Case]) -> list[Case]:
    """Return a middling and a large case with plain values, and if possible no size of 1."""
    plain = [case for case in cases if case.values == PLAIN]
    plain = [case for case in plain if min(case.sizes.values()) > 1] or plain
    plain.sort(key=lambda case: math.prod(case.sizes.values()))
    return [plain[len(plain) // 2], plain[len(plain) * 4 // 5]]


def real_sizes(op: Op, given: Any, on_cpu: bool) -> list[dict[str, int]]:
    """Return the `given` sizes, completed from the op's. By default, on a GPU, the op's own."""
    own = [dict(zip(op.least, sizes, strict=True)) for sizes in op.real]
    if given is None:
        return [] if on_cpu else own
    listed = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(sizes, Mapping) for sizes in listed):
        raise GradgateError(f"sizes must map sizes to numbers, as {{'T': 4096}}, not {given!r}.")
    chosen = [Limits(op.least, one_of=sizes) for sizes in listed]
    return [{size: limits.fit(size, n) for size, n in own[0].items()} for limits in chosen]
