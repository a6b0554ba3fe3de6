"""`gradgate parity --replay`: runs the cases that the fuzzer and failed audits have saved."""

from collections.abc import Mapping
from dataclasses import replace

from rich.console import Console
from rich.text import Text

from gradgate.gpu.runtimes.base import Runtime
from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.audit.cases import RepeatedCase
from gradgate.parity.audit.saved import SavedCase
from gradgate.parity.compare import kinds
from gradgate.parity.fuzz.subjects import trial_case
from gradgate.parity.fuzz.trial import Trial
from gradgate.parity.gate.run import GateReport, print_verdict, run_case
from gradgate.parity.gate.variants import Forced, require
from gradgate.parity.report.printing import print_case


def replay_cases(
    runtime: Runtime, cases: Mapping[str, Trial | SavedCase], console: Console
) -> GateReport:
    """Runs saved cases, each under its file's name and in its own precision."""
    report = GateReport(runtime, [])
    for name, saved in cases.items():
        console.print(Text(f"{name}: {saved}"))
        if isinstance(saved, Trial):
            title, case = saved.subject, trial_case(name, saved, runtime)
        else:
            title = saved.calls[-1].op
            case = Forced(RepeatedCase(name, saved), saved.hopper, saved.processors)
        require(case, runtime, [saved.precision])
        try:
            result = run_case(case, runtime, saved.precision)
        except Exception as error:  # the launchers and the oracle refuse inputs that do not fit
            raise GradgateError(f"{name} could not run: {type(error).__name__}: {error}") from error
        print_case(console, [replace(result, name=title)])
        for check in result.groups.get(kinds.EXCUSED, ()):
            console.print(Text(f"{check.name} is excused: {check.detail}."))
        if result.passed and isinstance(saved, SavedCase):
            console.print("That call is right here: the fault is mended, or lay in the run's GPU.")
        report.cases.append(result)
    print_verdict(console, report)
    return report
