"""`gradgate bench`."""

from typing import Annotated

from typer import Exit, Option

from gradgate.cli.reports import FAILED, JsonOption, choose, prepare_report, write_report
from gradgate.options.shared import BackendOption
from gradgate.oracle.spec.config import Precision
from gradgate.oracle.spec.errors import BackendUnavailableError, GradgateError


def bench(
    workload: Annotated[
        list[str] | None, Option(metavar="NAME", help="Run only this workload; may be repeated.")
    ] = None,
    peers: Annotated[
        bool, Option("--peers", help="Also time the peers, such as PyTorch, PEFT and Unsloth.")
    ] = False,
    peer: Annotated[
        list[str] | None, Option(metavar="NAME", help="Time only this peer; may be repeated.")
    ] = None,
    profile: Annotated[bool, Option("--profile", help="Show time per phase and kernel.")] = False,
    backend: BackendOption = "auto",
    precision: Annotated[
        Precision | None, Option(help="By default fast, and for some strict or fp8 too.")
    ] = None,
    json: JsonOption = None,
) -> None:
    """Pass the gate, then measure speed and memory. Needs a GPU."""
    from rich.console import Console

    from gradgate.gpu.runtimes import open_runtime
    from gradgate.parity.bench.peer_table import PEERS
    from gradgate.parity.bench.run import Benchmark
    from gradgate.parity.bench.tables import print_report
    from gradgate.parity.bench.workloads import WORKLOADS

    workloads = choose("workload", workload or list(WORKLOADS), WORKLOADS)
    chosen = choose("peer", peer or (list(PEERS) if peers else []), {name: name for name in PEERS})
    if backend not in ("auto", "cuda"):
        raise GradgateError(f"Only a GPU is timed, so the {backend} back end has no throughput.")
    try:
        runtime = open_runtime("cuda")
    except BackendUnavailableError as error:
        reason = str(error)[0].lower() + str(error)[1:]
        raise GradgateError(f"Without a GPU there is no throughput to report; {reason}") from None
    prepare_report(json)
    console = Console()
    report = Benchmark(runtime, console, chosen, profile).run(
        workloads, precision, lambda so_far: write_report(json, so_far.as_json())
    )
    print_report(console, report)
    if not report.gate.passed:
        raise Exit(FAILED)
    if missing := [w.case.name for w in workloads if w.case.name in report.not_run]:
        raise GradgateError(f"{', '.join(missing)} could not run: {report.not_run[missing[0]]}")
