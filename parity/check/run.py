"""Runs every case of an op through a kernel."""

from dataclasses import replace
from zlib import crc32

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.parity.check.calling import call
from gradgate.parity.check.comparison import compare_results
from gradgate.parity.check.dtypes import Dtype
from gradgate.parity.check.frameworks import Framework, Kernel
from gradgate.parity.check.limits import Limits
from gradgate.parity.check.op import Case, Op, Problem
from gradgate.parity.check.report import CheckReport


def run_check(
    op: Op, fn: Kernel, framework: Framework, dtype: Dtype, limits: Limits, seed: int
) -> CheckReport:
    outcomes = []
    for case in op.cases(limits):
        problem = draw(op, case, dtype, seed)
        # The kernel runs first, so no memory that it is handed can hold the oracle's values.
        results = call(fn, framework, problem, dtype)
        with np.errstate(all="ignore"):  # the comparison reports whatever is not finite
            outcomes.append((case, compare_results(op, problem, results, dtype)))
    where = framework.name, dtype.name, framework.device
    return CheckReport(op, *where, seed, limits.describe(), framework.tf32_remedy(), outcomes)


def draw(op: Op, case: Case, dtype: Dtype, seed: int) -> Problem:
    """Draw a case's inputs from a seed of its own, rounded to `dtype` but held in float64."""

    def rounded(arrays: dict[str, Array]) -> dict[str, Array]:
        return {name: x.astype(dtype).astype(np.float64) for name, x in arrays.items()}

    problem = op.draw(case, np.random.default_rng([seed, crc32(case.name.encode())]), dtype)
    return replace(problem, inputs=rounded(problem.inputs), upstream=rounded(problem.upstream))
