"""Rewrite the tables and the chart in the docs from the reports in docs/figures."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from scripts.peer_chart import Race, chart

DOCS = Path(__file__).parent.parent / "docs"
SLOT = re.compile(r"(<!-- table: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
CHART = DOCS / "figures" / "peers.svg"
PROFILED = ("rwkv7-0.1b", "rwkv7-1.5b", "wkv7-wide", "wkv7-long", "moba-64k")
MAIN_SHARE = 0.015  # of a workload's time

Report = dict[str, Any]


def read(name: str) -> Report:
    return dict(json.loads((DOCS / "figures" / f"{name}.json").read_text("utf-8")))


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def parity(report: Report) -> str:
    def worst(case: Report, kind: str) -> str:
        """The check of this kind that comes closest to its bound."""
        errors, bounds = case["errors"], case["bounds"]
        names = [name for name in errors if name.rpartition(" ")[0] == kind]
        name = max(
            names, key=lambda name: errors[name] and errors[name] / bounds[name], default=None
        )
        return f"{errors[name]:.1e} / {bounds[name]:.1e}" if name else ""

    by_precision = {(case["name"], case["precision"]): case for case in report["cases"]}
    columns = [("strict", ""), ("strict", "op"), ("fast", "op"), ("fast", "cosine")]
    return table(
        ["Case", "`strict`, whole model", "`strict`, ops", "`fast`, ops", "`fast`, 1 − cosine"],
        (
            [f"`{name}`", *(worst(by_precision[name, p], kind) for p, kind in columns)]
            for name in dict.fromkeys(name for name, _ in by_precision)
        ),
    )


def bench(report: Report) -> str:
    def row(w: Report) -> list[str]:
        return [
            f"`{w['name']}`",
            w["precision"],
            f"{w['ms']:.2f}",
            f"{w['tokens_per_s']:,}",
            f"{w['share_of_peak']:.0%}",
            f"{w['peak_gib']:.1f}",
            f"{w['gate_error']:.1e} / {w['gate_bound']:.1e}",
        ]

    headings = ["Workload", "Precision", "ms", "Tokens/s", "Of peak", "GiB", "Gate"]
    return table(headings, map(row, report["workloads"]))


def with_peers(report: Report) -> list[tuple[Report, Report]]:
    """The workloads in bfloat16 that have a recorded peer, each with it."""
    recorded = read("peers")
    fast = (w for w in report["workloads"] if w["precision"] == "fast")
    return [(w, recorded[w["name"]]) for w in fast if w["name"] in recorded]


def peers(report: Report) -> str:
    def row(w: Report, peer: Report) -> list[str]:
        memory = f"{w['peak_gib'] / peer['gib']:.0%} of {peer['gib']} GiB" if "gib" in peer else ""
        best = peer["name"], f"{peer['ms']:.4g}", f"{peer['ms'] / w['ms']:.1f}×"
        return [f"`{w['name']}`", *best, memory, f"{peer['pytorch_ms']:.0f}"]

    headings = ["Workload", "Best peer", "Its ms", "Speed-up", "Our memory", "Plain PyTorch, ms"]
    return table(headings, (row(*pair) for pair in with_peers(report)))


def peers_chart() -> str:
    report = read("bench")
    races = [Race(w["name"], w["ms"], peer["name"], peer["ms"]) for w, peer in with_peers(report)]
    return chart(f"Time of a step in bfloat16 on an {report['device']}", races)


def floors(report: Report) -> str:
    def rows(w: Report) -> Iterable[list[str]]:
        times, least = w["profile"]["kernels"], w["profile"]["floors"]
        main = (kernel for kernel, ms in times.items() if ms >= MAIN_SHARE * sum(times.values()))
        for place, kernel in enumerate(main):
            ms, floor = times[kernel], least[kernel]
            figures = f"{ms:.2f}", f"{floor:.2f}", f"{ms / floor:.1f}×"
            yield ["" if place else f"`{w['name']}`", f"`{kernel}`", *figures]

    profiled = (w for w in report["workloads"] if w["name"] in PROFILED)
    headings = ["Workload", "Kernel", "ms", "Floor, ms", "Distance"]
    return table(headings, (row for w in profiled for row in rows(w)))


def fuzz(report: Report) -> str:
    subjects = report["subjects"]
    excused = (f"`{name}` {len(s['excuses'])}" for name, s in subjects.items() if s["excuses"])
    row = [
        str(report["seed"]),
        f"{report['cases']:,}",
        str(sum(subject["failure"] is not None for subject in subjects.values())),
        f"{report['excused'] / report['cases']:.1%}: {', '.join(excused)}",
    ]
    return table(["Seed", "Cases", "Failed", "Excused"], [row])


def planted(report: Report) -> str:
    def row(label: str, bugs: Sequence[Report]) -> list[str]:
        caught = [bug["backend"] for bug in bugs if bug["status"] == "caught"]
        return [label, *map(str, (len(bugs), caught.count("cuda"), caught.count("emulated")))]

    bugs = report["bugs"]
    files = {"kernels and headers": (".cu", ".cuh"), "launchers, wiring and graph": (".py",)}
    return table(
        ["Edits to", "Bugs", "Caught on the GPU", "Caught on the emulator"],
        (row(x, [bug for bug in bugs if bug["file"].endswith(files[x])]) for x in files),
    )


# Each table's report, and what makes it.
TABLES = {
    "parity": ("parity", parity),
    "bench": ("bench", bench),
    "peers": ("bench", peers),
    "floors": ("bench", floors),
    "fuzz": ("fuzz", fuzz),
    "fuzz-emulated": ("fuzz-emulated", fuzz),
    "planted": ("planted", planted),
}


def filled(page: str) -> str:
    def fill(slot: re.Match[str]) -> str:
        name, make = TABLES[slot[2]]
        report = read(name)
        card = f"{report['device']}; {report['toolchain']}.\n\n" if name == slot[2] else ""
        return f"{slot[1]}{card}{make(report)}{slot[3]}"

    return SLOT.sub(fill, page)


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(filled(path.read_text("utf-8")), "utf-8")
    CHART.write_text(peers_chart(), "utf-8")
