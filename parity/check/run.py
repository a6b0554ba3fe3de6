"""Runs the cases of an op through a kernel."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from zlib import crc32

import numpy as np
from numpy.random import Generator

from gradgate.parity.check.bias import BIAS, find_bias
from gradgate.parity.check.calling import FORWARD, PASSES, RAISED, Caller, Results
from gradgate.parity.check.cases import typical_cases
from gradgate.parity.check.comparison import Expected, expect
from gradgate.parity.check.hints import could_be_rounding
from gradgate.parity.check.layouts import LAYOUTS
from gradgate.parity.check.op import Case, Op, Problem, UndefinedError
from gradgate.parity.check.outcome import Outcome, failure, tensor_of
from gradgate.parity.check.real_sizes import REAL, Tiling
from gradgate.parity.check.report import CheckReport
from gradgate.parity.check.side_effects import check_inputs, check_twice, check_written


@dataclass(frozen=True)
class Checker:
    """A check that is ready to run. `limits` and `unchecked` are in words, for the report."""

    op: Op
    call: Caller
    cases: list[Case]
    seed: int
    overwrites: Collection[str]
    limits: list[str]
    unchecked: list[str]

    def run(self) -> CheckReport:
        outcomes = list(self.outcomes())
        if left := len(self.cases) - len(outcomes):
            outcomes[-1].notes.append(
                f"The kernel left the device unusable, so {left} more cases did not run. "
                "`gradgate check` would go on in a new process."
            )
        return self.report(outcomes)

    def outcomes(self, earlier: Sequence[Outcome] = ()) -> Iterator[Outcome]:
        """Run the cases that follow the `earlier` ones, for as long as the device works."""
        done = list(earlier)
        for case in self.cases[len(done) :]:
            rng = np.random.default_rng([self.seed, crc32(case.name.encode())])
            run = self._run_real if case.values == REAL else self._run
            try:
                with np.errstate(all="ignore"):  # the comparison reports whatever is not finite
                    outcome = run(case, rng, done)
            except UndefinedError as error:
                outcome = Outcome(case, notes=[f"Left out {case.name}: {error}."])
            works = self.call.framework.works()
            if not (works or outcome.failures):
                outcome.checks.append(failure(FORWARD, "left the device unusable"))
            done.append(outcome)
            yield outcome
            if not works:
                return

    def report(self, outcomes: list[Outcome]) -> CheckReport:
        framework = self.call.framework
        where = framework.name, self.call.dtype.name, framework.device
        words = self.limits, self.unchecked, framework.tf32_remedy()
        return CheckReport(self.op, *where, self.seed, *words, outcomes)

    def _run(self, case: Case, rng: Generator, earlier: Sequence[Outcome]) -> Outcome:
        outcome, dtype = Outcome(case), self.call.dtype
        problem = self.op.draw(case, rng, dtype).rounded_to(dtype)
        # The kernel runs first, so no memory that it is handed can hold the oracle's values. In
        # this call its library's `empty` is untouched, as a JIT compiler may need.
        first = self.call(problem, case.values)
        if refusal := self._refusal(case, first, earlier):
            return Outcome(case, notes=[f"It refuses {case.values}: it {refusal}"])
        second = zeroed = first if first.faults else self.call(problem, case.values, math.nan)
        if not second.faults and any(np.isnan(x).any() for x in second.tensors.values()):
            zeroed = self.call(problem, case.values, 0)

        expected = {} if FORWARD in first.faults else expect(self.op, problem, first.tensors, dtype)
        for name, wanted in expected.items():
            got = first.tensors[name]
            again = second.tensors.get(name, got)
            unwritten = check_written(wanted, again, zeroed.tensors.get(name, again))
            outcome.checks += unwritten or check_twice(outcome, wanted, got, again)
            outcome.over_least[name] = wanted.over_least(got)
        self._check_conduct(outcome, problem, replace(first, faults=second.faults))
        if not second.faults and (doubtful := self._doubtful(outcome, expected, earlier)):
            biases, outcome.random = find_bias(self.op, case, self.call, doubtful, rng)
            outcome.checks += biases
        return outcome

    def _run_real(self, case: Case, rng: Generator, earlier: Sequence[Outcome]) -> Outcome:
        outcome, dtype, tiling = Outcome(case), self.call.dtype, Tiling(self.op, case.sizes)
        part = self.op.draw(Case(self.op.period(case.sizes)), rng, dtype)
        problem = tiling.damped(part).rounded_to(dtype)
        results = self.call(tiling.whole(problem, dtype), fill=math.nan)
        if FORWARD not in results.faults:
            for got, expected in tiling.worst_copies(problem, results.tensors, dtype):
                outcome.checks += expected.checks(got)
        self._check_conduct(outcome, problem, results)
        return outcome

    def _refusal(self, case: Case, results: Results, earlier: Sequence[Outcome]) -> str:
        """Return the exception by which a kernel refused a layout, which misleads nobody."""
        raised = [why for why in results.faults.values() if why.startswith(RAISED)]
        if case.values not in LAYOUTS or not raised or not self.call.framework.works():
            return ""
        contiguous = (x.failures for x in earlier if x.case == Case(case.sizes))
        also = any(check.name in PASSES for check in next(contiguous, []))
        return "" if also else raised[0].splitlines()[0]

    def _check_conduct(self, outcome: Outcome, problem: Problem, results: Results) -> None:
        outcome.gradients = problem.gradients
        check_inputs(outcome, results, problem.gradients, self.overwrites)
        outcome.checks += results.failures

    def _doubtful(
        self, outcome: Outcome, expected: dict[str, Expected], earlier: Sequence[Outcome]
    ) -> dict[str, Expected]:
        """Return the results to test for bias.

        Those are all that pass a typical case, and any that fails for the first time by so little
        that it could be rounding. One bias in a tensor is enough.
        """
        before = [check for x in earlier for check in x.failures]
        failed = {tensor_of(check): check for check in outcome.failures}
        names = {name for name, x in failed.items() if could_be_rounding(x.error, self.call.dtype)}
        names -= set(map(tensor_of, before))
        if outcome.case in typical_cases(self.cases):
            names |= expected.keys() - failed.keys()
        names -= {tensor_of(check) for check in before if check.name.endswith(BIAS)}
        return {name: x for name, x in expected.items() if name in names}
