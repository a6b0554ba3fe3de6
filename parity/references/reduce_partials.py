"""The reference for sums over rows."""

from gradgate.oracle.spec.arrays import Array
from gradgate.parity.references.registry import Expected, added, reference


@reference({})
def reduce_partials(partial: Array, total: Array, accumulate: bool) -> Expected:
    return {"total": added(total, partial.sum(axis=0), accumulate)}
