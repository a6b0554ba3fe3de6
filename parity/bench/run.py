"""Gates each workload, then measures it."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from rich.console import Console

from gradgate.gpu.runtimes.base import Runtime
from gradgate.oracle.spec.config import Precision
from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.bench import timing
from gradgate.parity.bench.floors import Ceilings
from gradgate.parity.bench.launch_peer import Answer, run_peers
from gradgate.parity.bench.peer_table import PEERS
from gradgate.parity.bench.workloads import Workload
from gradgate.parity.compare.kinds import MODEL, OPS
from gradgate.parity.gate.cases import CASES, PRECISIONS, gated_precisions
from gradgate.parity.gate.run import GateReport, run_gate
from gradgate.parity.report.printing import print_case
from gradgate.parity.report.results import CaseResult


@dataclass
class Measurement:
    """A workload's speed and memory in one precision, and the largest error in its own checks.

    `floor_ms` is the least possible time at the ceilings of this run. `peers` holds each peer's ms,
    also from this run, and the fields after it have the same keys.
    """

    name: str
    precision: Precision
    ms: float
    floor_ms: float
    tokens_per_s: float
    share_of_peak: float
    peak_gib: float
    gate_error: float
    gate_bound: float
    profile: dict[str, dict[str, float]] | None
    peers: dict[str, float] = field(default_factory=dict)
    peer_gib: dict[str, float] = field(default_factory=dict)
    peer_precisions: dict[str, str] = field(default_factory=dict)
    peer_versions: dict[str, dict[str, str]] = field(default_factory=dict)


@dataclass
class BenchReport:
    """A benchmark's results. `gate` holds the standard cases and then the workloads' own."""

    gate: GateReport
    ceilings: dict[Precision, Ceilings] = field(default_factory=dict)
    workloads: list[Measurement] = field(default_factory=list)
    not_run: dict[str, str] = field(default_factory=dict)

    def add_peer(self, peer: str, workload: str, answer: Answer) -> None:
        if "error" in answer:
            self.not_run[f"{peer} on {workload}"] = answer["error"]
            return
        name = f"{peer} ({answer['variant']})" if "variant" in answer else peer
        for measurement in self.rivals_of(peer, workload):
            measurement.peers[name] = answer["ms"]
            measurement.peer_gib[name] = answer["gib"]
            measurement.peer_precisions[name] = PEERS[peer].precision
            measurement.peer_versions[name] = answer["versions"]

    def rivals_of(self, peer: str, workload: str) -> list[Measurement]:
        """Return the workload's measurements that this peer is compared with."""
        own = (m for m in self.workloads if m.name == workload)
        return [m for m in own if PEERS[peer].competes_with(m.precision)]

    def as_json(self) -> dict[str, Any]:
        return {
            "device": self.gate.runtime.device,
            "toolchain": self.gate.runtime.toolchain,
            "passed": self.gate.passed,
            "ceilings": {
                precision: {k: x for k, x in c._asdict().items() if x}
                for precision, c in self.ceilings.items()
            },
            "workloads": [asdict(workload) for workload in self.workloads],
            "not_run": self.not_run,
        }


class Benchmark:
    """Gates and times workloads on a GPU, then times each of the `peers` on those that it has."""

    def __init__(
        self, runtime: Runtime, console: Console, peers: Sequence[str], profile: bool
    ) -> None:
        if runtime.name != "cuda":
            raise GradgateError("Only a GPU is timed, so there is no throughput to report.")
        self._runtime, self._console, self._peers, self._profile = runtime, console, peers, profile

    def run(
        self,
        workloads: Sequence[Workload],
        precision: Precision | None,
        save: Callable[[BenchReport], None] = lambda report: None,
    ) -> BenchReport:
        """Run each workload in `precision`, or else in its usual ones, until a check fails.

        `save` gets the report after each workload or peer, so that an interruption loses little.
        """
        self._runtime.check_precision(precision or "fast")
        report = BenchReport(run_gate(self._runtime, CASES.values(), PRECISIONS, self._console))
        for workload in workloads:
            if report.gate.passed:
                try:
                    self._run_workload(report, workload, precision)
                except GradgateError as error:  # a smaller workload may still fit
                    report.not_run[workload.case.name] = str(error)
            if not report.gate.passed:
                report.workloads.clear()
            save(report)
        specs = {
            (peer, w.case.name): w.peer_spec()
            for w in workloads
            for peer in w.peers
            if peer in self._peers and report.rivals_of(peer, w.case.name)
        }
        gc.collect()  # the peers get the whole GPU
        for (peer, name), answer in run_peers(specs):
            report.add_peer(peer, name, answer)
            save(report)
        return report

    def _run_workload(
        self, report: BenchReport, workload: Workload, only: Precision | None
    ) -> None:
        usual = (p for p in workload.precisions if p != "fp8" or self._runtime.has_fp8)
        precisions = [only] if only else list(usual)
        gated_in = gated_precisions(precisions)
        apart = [case for p in gated_in for case in workload.gate_apart(self._runtime, p)]
        if apart and not self._accept(report, apart):
            return

        measured = []
        for precision in precisions:
            if precision not in report.ceilings:
                self._runtime.tunes = True
                report.ceilings[precision] = timing.measure_ceilings(self._runtime, precision)
            if not (measurement := self._measure(report, workload, precision, apart)):
                return
            measured.append(measurement)
        report.workloads += measured

    def _measure(
        self,
        report: BenchReport,
        workload: Workload,
        precision: Precision,
        apart: list[CaseResult],
    ) -> Measurement | None:
        runtime, case = self._runtime, workload.case
        gc.collect()
        runtime.peak_bytes = runtime.allocated_bytes
        gated = workload.gate(runtime, precision)
        if not self._accept(report, gated.checks):
            return None

        def step() -> None:
            if not gated.step():  # it would skip its update, and so look faster
                raise GradgateError("A timed step was not finite.")

        ms = timing.median_ms(step, workload.steps) / gated.times
        ceilings = report.ceilings[precision]
        floor_ms = workload.work(gated.program).least_ms(ceilings)
        own = [result for result in apart + gated.checks if result.precision == precision]
        checks = (c for r in own for kind in (MODEL, OPS) for c in r.groups.get(kind, ()))
        worst = max(checks, key=lambda check: check.error)
        is_profiled = self._profile and gated.stands_alone
        return Measurement(
            name=case.name,
            precision=precision,
            ms=round(ms, 3),
            floor_ms=round(floor_ms, 4),
            tokens_per_s=round(1e3 * gated.tokens / ms),
            share_of_peak=round(floor_ms / ms, 4),
            peak_gib=round(runtime.peak_bytes / 2**30, 3),
            gate_error=float(f"{worst.error:.3g}"),
            gate_bound=float(f"{worst.bound:.3g}"),
            profile=timing.profile(gated.program, ceilings)._asdict() if is_profiled else None,
        )

    def _accept(self, report: BenchReport, done: list[CaseResult]) -> bool:
        print_case(self._console, done)
        report.gate.cases.extend(done)
        return report.gate.passed
