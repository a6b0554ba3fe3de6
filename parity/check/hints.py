"""Finds what the failing cases have in common."""

from collections.abc import Sequence

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.parity.check.op import PLAIN, Case, Op

LEAST_SHARE = 2 / 3  # of the cases with a trait must fail, or it is a coincidence


def common_trait(op: Op, failed: Sequence[Case], passed: Sequence[Case]) -> str:
    """Name the trait of every failing case that the fewest passing ones share, if there is one."""
    if not failed or not passed:
        return ""
    counts = {
        words: int(holds.sum())
        for words, holds in _traits(op, [*failed, *passed], failed).items()
        if holds[: len(failed)].all() and not holds.all()
    }
    best = min(counts, key=counts.__getitem__, default="")
    return f"Fails only {best}." if best and len(failed) >= LEAST_SHARE * counts[best] else ""


def _traits(op: Op, cases: Sequence[Case], failed: Sequence[Case]) -> dict[str, Array]:
    """Return which cases have each trait, with the likelier causes first."""
    sizes = {size: np.array([case.sizes[size] for case in cases]) for size in cases[0].sizes}
    kinds, traits = list(dict.fromkeys(case.values for case in failed)), {}
    if PLAIN not in kinds and len(kinds) <= 3:
        traits[f"with {' or '.join(kinds)}"] = np.array([case.values in kinds for case in cases])
    traits |= op.traits(sizes)
    for size in sorted(sizes, key=lambda size: size != "T"):
        n, where = sizes[size], f"where {size}"
        traits[f"{where} = 1"] = n == 1
        steps = (16, 32, 64, 128, 8, 4, 2) if size in ("T", "N", "C", "V") else ()
        traits |= {f"{where} is not a multiple of {step}": n % step > 0 for step in steps}
        traits |= {f"{where} > {2**power}": n > 2**power for power in reversed(range(17))}
        traits[f"{where} is not a power of two"] = n & (n - 1) > 0
        traits |= {f"{where} is a multiple of {step}": n % step == 0 for step in steps[:4]}
        traits |= {f"{where} < {step}": n < step for step in steps}
    if "N" in sizes:
        N = sizes["N"]
        traits |= {f"where N = {N[0]}": N[0] == N, f"where N is not {N[-1]}": N[-1] != N}
    return traits
