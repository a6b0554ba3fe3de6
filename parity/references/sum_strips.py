"""The reference for sums over rows."""

from oracle.spec.arrays import Array
from parity.references.registry import Expected, added, reference


@reference({})
def sum_strips(partial: Array, total: Array, accumulate: bool) -> Expected:
    return {"total": added(total, partial.sum(axis=0), accumulate)}
