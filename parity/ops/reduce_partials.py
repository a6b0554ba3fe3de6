"""Checks of the sum over partial results."""

from functools import partial

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import reduce_partials as gpu
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.reference import Expected, added, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Far, Inputs, Maker, OpSubject, Uploads


@reference({})
def reduce_partials(partial: Array, total: Array, accumulate: bool) -> Expected:
    return {"total": added(total, partial.sum(axis=0), accumulate)}


class ReducePartials(OpSubject):
    far = Far(B=2**13 - 2**6, T=1, C=2**20)  # few rows, since a block sums over all of them

    def strategy(self, draw: Draw) -> Inputs:
        rows, count = draw.size(600, 16, 128, 512), draw.size(100, 32)
        x = {"partial": draw.values(rows, count), "total": draw.values(count)}
        return x | {"accumulate": draw.one_in(2)}

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        return [{"partial": make.rows(C), "total": make.fixed(C), "accumulate": True}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        gpu.reduce_partials(p, up.float32("partial"), up.float32("total"), x["accumulate"])


SUBJECTS = {"sum-strips": ReducePartials()}

bug = partial(Bug.of, file="kernels/reduce_partials.cu", case="norms-tall", op="rms_norm_backward")
BUGS = [
    bug("strips-one-turn", Kind.SHORT, "rows; row += BATCH * warps", "rows; row += rows"),
    bug("strips-barrier", Kind.BARRIER, "__syncthreads();", "", case="norms-extreme",
        op="norm_shift_backward"),
]  # fmt: skip
