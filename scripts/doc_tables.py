"""Rewrite the tables in the docs from the reports in docs/figures."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parent.parent / "docs"
SLOT = re.compile(r"(<!-- table: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)

Report = dict[str, Any]


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def parity(report: Report) -> str:
    def worst(case: Report, kind: str) -> str:
        """The check of this kind that comes closest to its bound."""
        errors, bounds = case["errors"], case["bounds"]
        names = [name for name in errors if name.rpartition(" ")[0] == kind]
        name = max(names, key=lambda name: errors[name] / bounds[name], default=None)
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
        peers = (f"{ms:.1f}{name.removeprefix('pytorch')}" for name, ms in w["peers"].items())
        return [
            f"`{w['name']}`",
            w["precision"],
            f"{w['ms']:.2f}",
            f"{w['tokens_per_s']:,}",
            f"{w['share_of_peak']:.0%}",
            f"{w['peak_gib']:.1f}",
            f"{w['gate_error']:.1e} / {w['gate_bound']:.1e}",
            ", ".join(peers),
        ]

    headings = ["Workload", "Precision", "ms", "Tokens/s", "Of peak", "GiB", "Gate", "PyTorch, ms"]
    return table(headings, map(row, report["workloads"]))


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


TABLES = {"parity": parity, "bench": bench, "fuzz": fuzz, "fuzz-emulated": fuzz, "planted": planted}


def filled(page: str) -> str:
    def fill(slot: re.Match[str]) -> str:
        report = json.loads((DOCS / "figures" / f"{slot[2]}.json").read_text("utf-8"))
        body = TABLES[slot[2]](report)
        return f"{slot[1]}{report['device']}; {report['toolchain']}.\n\n{body}{slot[3]}"

    return SLOT.sub(fill, page)


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(filled(path.read_text("utf-8")), "utf-8")
