"""Every planted bug: those in each op's file, and those here, which belong to no single op."""

from gradgate.parity import ops
from gradgate.parity.planted.catalogue import headers, runtime, wiring

BUGS = ops.by_name((bug.name, bug) for part in (ops, headers, wiring, runtime) for bug in part.BUGS)
