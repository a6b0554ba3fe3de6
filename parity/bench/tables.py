"""Prints the benchmark's results on a terminal."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gradgate.parity.bench.run import BenchReport, Measurement
from gradgate.parity.report.printing import plain_table


def print_report(console: Console, report: BenchReport) -> None:
    if not report.gate.passed:
        console.print(Text("The gate failed, so no throughput is reported.", "bold red"))
        return
    for workload in report.workloads:
        _print_profile(console, workload)

    table = _table(report.gate.runtime.device, "", "ms", "floor", "tokens/s", "of peak", "GiB")
    for w in report.workloads:
        speed = f"{w.ms:.2f}", f"{w.floor_ms:.2f}", f"{w.tokens_per_s:,}", f"{w.share_of_peak:.0%}"
        table.add_row(w.name, w.precision, *speed, f"{w.peak_gib:.1f}")
        for peer, ms in w.peers.items():
            theirs = f"{ms:.2f}", "", "", "", f"{w.peer_gib[peer]:.1f}"
            table.add_row(f"  {peer}", w.peer_precisions[peer], *theirs)
    console.print(table)
    for precision, ceilings in report.ceilings.items():
        rate = f"{ceilings.flops_per_s / 1e12:.0f} TFLOP/s"
        if fp8_rate := ceilings.fp8_flops_per_s:
            rate = f"{fp8_rate / 1e12:.0f} TFLOP/s ({rate} in bfloat16)"
        peak = f"{rate}, {ceilings.bytes_per_s / 1e12:.2f} TB/s"
        console.print(Text(f"Measured peak in {precision}: {peak}."))
    for name, reason in report.not_run.items():
        console.print(Text(f"Not run: {name}. {reason}", "yellow"))


def _print_profile(console: Console, workload: Measurement) -> None:
    if not workload.profile:
        return
    for kind, floors in (("phases", {}), ("kernels", workload.profile["floors"])):
        times = workload.profile[kind]
        table = _table(f"{workload.name}, {workload.precision}: {kind}", "ms", "share")
        if floors:
            table.add_column("floor", justify="right")
        for name, ms in times.items():
            floor = [f"{floors[name]:.3f}"] if floors else []
            table.add_row(name, f"{ms:.3f}", f"{ms / sum(times.values()):.1%}", *floor)
        console.print(table, "")


def _table(first: str, *others: str) -> Table:
    table = plain_table()
    table.add_column(Text(first), no_wrap=True)
    for heading in others:
        table.add_column(heading, justify="right")
    return table
