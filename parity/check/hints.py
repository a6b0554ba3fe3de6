"""Says what a failure points to, where the evidence is strong enough."""

from collections.abc import Iterator, Sequence
from itertools import compress
from statistics import median

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.parity.check.bias import BIAS
from gradgate.parity.check.calling import BACKWARD, CRASHED, HUNG, PASSES
from gradgate.parity.check.dtypes import Dtype, is_half, roundoff
from gradgate.parity.check.layouts import LAYOUTS
from gradgate.parity.check.op import PLAIN, Case, Op
from gradgate.parity.check.outcome import Outcome, tensor_of
from gradgate.parity.check.side_effects import CHANGED, UNREPEATABLE, UNWRITTEN

LEAST_SHARE = 2 / 3  # of the cases with a trait must fail, or it is a coincidence
FEWEST_WITHOUT = 3  # cases must lack a trait, or it is just what nearly all cases are like
JUMP = 3  # how much nearer their bounds the failing cases must be than those without the trait

ROUNDINGS = 32  # how many roundings' worth of error could still be rounding alone
TF32_ROUNDOFF = 2**-11

# What it means if a failed check's name ends in these words.
MEANINGS = {
    BIAS: "A bias is an error that repeats on nearby inputs, which rounding to nearest does not "
    "make: look for a wrong or rounded constant, a dropped term, an approximation or a truncation.",
    CHANGED: "If it may overwrite an input, declare that with overwrites.",
    UNWRITTEN: "Is every element stored, and every accumulator zeroed first?",
    UNREPEATABLE: "Equal calls differ more than reordered sums do: look for a race, or for state "
    "that outlives a call.",
}


def could_be_rounding(error: float, dtype: Dtype) -> bool:
    return error < ROUNDINGS * (roundoff(dtype) if is_half(dtype) else TF32_ROUNDOFF)


def find_hints(op: Op, outcomes: Sequence[Outcome], dtype: Dtype, tf32: str) -> Iterator[str]:
    """Yield hints, some of them empty. `tf32` says how to turn tf32 off, if it may be on."""
    failed = [x.case for x in outcomes if x.failures]
    failures = [check for x in outcomes for check in x.failures]
    failing = list(dict.fromkeys(map(tensor_of, failures)))
    if all(case.values in LAYOUTS for case in failed):
        yield f"Fails only with {' or '.join(case.values for case in failed)}."
        yield "Does it ignore strides? If it takes only contiguous inputs, declare contiguous."
        return
    yield _common_trait(op, outcomes)
    if set(failing) <= {name for x in outcomes for name in x.gradients}:
        yield f"The forward is right; only {', '.join(failing)} failed."
    if faults := [check.detail for check in failures if check.name in PASSES]:
        if any(why.startswith(HUNG) for why in faults):
            yield "If it was still compiling or tuning, give it a longer --timeout."
        elif not all(why.startswith(CRASHED) for why in faults):
            hint = "If it does not take some sizes, declare that as limits."
            if len(failed) == len(outcomes) and BACKWARD in f"{failing} {faults[0]}":
                hint = "If it has no backward, declare forward_only."
            yield f"It is called as {op.signature}. {hint}"
        return
    yield op.hint(failed)
    slight = could_be_rounding(median(check.error for check in failures), dtype)
    if slight and tf32 and dtype == np.float32:
        yield f"Matmuls in tf32 would give errors of this size: {tf32}."
    random = {name for x in outcomes for name in x.random & set(map(tensor_of, x.failures))}
    repeatable = not any(check.name.endswith(UNREPEATABLE) for check in failures)
    if slight and repeatable and random >= set(failing):
        yield (
            "Most of the error changes on nearby inputs, so it looks like rounding, but more than "
            "the op needs. Is a sum or an intermediate kept in 16 bits?"
        )
    else:
        yield from (x for end, x in MEANINGS.items() if any(c.name.endswith(end) for c in failures))


def _common_trait(op: Op, outcomes: Sequence[Outcome]) -> str:
    """Name the trait of every failing case that the fewest passing ones share, if there is one.

    The cases without it must pass clearly. An error that is near the bound everywhere has no trait,
    whichever cases it happens to fail.
    """
    shares = np.array([max(check.share for check in x.checks) for x in outcomes])
    failed = np.array([bool(x.failures) for x in outcomes])
    if all(check.name.endswith(BIAS) for x in outcomes for check in x.failures):
        return ""  # few cases are tested for it
    cases = [x.case for x in outcomes]
    sizes = {size: np.array([case.sizes[size] for case in cases]) for size in cases[0].sizes}
    own = op.traits(sizes)
    counts = {
        words: int(holds.sum())
        for words, holds in _traits(own, cases, sizes, failed).items()
        if holds[failed].all()
        and (~holds).sum() >= (1 if words in own else FEWEST_WITHOUT)
        and JUMP * shares[~holds].max() < median(shares[failed])
    }
    best = min(counts, key=counts.__getitem__, default="")
    return f"Fails only {best}." if best and failed.sum() >= LEAST_SHARE * counts[best] else ""


def _traits(
    own: dict[str, Array], cases: Sequence[Case], sizes: dict[str, Array], failed: Array
) -> dict[str, Array]:
    """Return which cases have each trait, with the likelier causes first."""
    kinds, traits = list(dict.fromkeys(x.values for x in compress(cases, failed))), {}
    if PLAIN not in kinds and len(kinds) <= 3:
        traits[f"with {' or '.join(kinds)}"] = np.array([case.values in kinds for case in cases])
    traits |= own
    for size in sorted(sizes, key=lambda size: size != "T"):
        n, where = sizes[size], f"where {size}"
        traits[f"{where} = 1"] = n == 1
        steps = () if size in ("B", "H", "G", "chunk", "top_k") else (16, 32, 64, 128, 8, 4, 2)
        traits |= {f"{where} is not a multiple of {step}": n % step > 0 for step in steps}
        traits |= {f"{where} > {2**power}": n > 2**power for power in reversed(range(17))}
        traits[f"{where} is not a power of two"] = n & (n - 1) > 0
        traits |= {f"{where} is a multiple of {step}": n % step == 0 for step in steps[:4]}
        traits |= {f"{where} < {step}": n < step for step in steps}
    if "N" in sizes:
        failing, passing = sizes["N"][failed], sizes["N"][~failed]
        traits |= {f"where N = {N}": sizes["N"] == N for N in failing[:1]}
        traits |= {f"where N is not {N}": sizes["N"] != N for N in passing[-1:]}
    return traits
