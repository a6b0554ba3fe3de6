"""The manual's tables of measured figures, and its chart, from the reports in docs/figures."""

import json
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from gradgate.parity.bench.peer_table import PEERS
from scripts.markdown import table
from scripts.peer_chart import Comparison, chart
from scripts.record_figure import Report, share_of_bound

FIGURES = Path(__file__).parent.parent / "docs" / "figures"
HEADLINES = {
    "rwkv7-0.1b": "RWKV-7 0.1B, a whole step of 64 × 512 tokens",
    "rwkv7-1.5b": "RWKV-7 1.5B, a whole step of 4 × 4,096 tokens",
    "moba-64k": "MoBA on 65,536 tokens, forward and backward",
    "qwen3-0.6b": "Qwen3-0.6B, a whole step of 8 × 2,048 tokens",
    "qwen3-4b-lora": "Qwen3-4B, a whole LoRA step of 4 × 2,048 tokens",
    "qwen3-4b-qlora-short": "Qwen3-4B, a whole QLoRA step of 128 tokens",
    "qwen3-4b-qlora": "The same on 4 × 2,048 tokens",
    "qwen3-4b-qlora-lean": "The same, recomputing activations",
    "qwen3.5-4b-lora": "Qwen3.5-4B, a whole LoRA step of 4 × 2,048 tokens",
    "gemma3-4b-lora": "Gemma 3 4B, the same",
    "qwen3-4b-decode": "Qwen3-4B, generating a token after 1,024",
    "qwen3-4b-decode-256": "The same for 256 rows",
    "rwkv7-1.5b-decode": "RWKV-7 1.5B, generating a token",
    "rwkv7-1.5b-decode-256": "The same for 256 rows",
}
# The rows of the gate's table, by precision and kind of check.
CHECKS = {
    ("strict", "model"): "`strict`, whole model",
    ("strict", "l2wrap"): "`strict`, L2Wrap alone",
    ("strict", "op"): "`strict`, ops replayed",
    ("fast", "op"): "`fast`, ops replayed",
    ("fast", "cosine"): "`fast`, 1 − cosine",
    ("fast", "adamw"): "`fast`, AdamW",
    ("fast", "muon"): "`fast`, Muon",
    ("fp8", "op"): "`fp8`, ops replayed",
    ("fp8", "cosine"): "`fp8`, 1 − cosine",
}
PROFILED = (
    *product(("rwkv7-0.1b", "wkv7-long", "moba-64k", "qwen3-0.6b"), ["fast"]),
    *product(("rwkv7-1.5b", "qwen3-0.6b", "qwen3-4b-lora"), ["fp8"]),
)
MAIN_SHARE = 0.03  # of a workload's time
# The rows that compare a workload, by our precision and that of the peers.
MATCHES = {
    ("fast", "bfloat16"): "bfloat16",
    ("fp8", "bfloat16"): "FP8 against bfloat16",
    ("fp8", "fp8"): "FP8",
}


class Peer(NamedTuple):
    """Another implementation's result, from the same run as ours."""

    name: str
    ms: float
    gib: float
    version: str

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


def read(name: str) -> Report:
    return dict(json.loads((FIGURES / f"{name}.json").read_text("utf-8")))


def card(report: Report) -> str:
    """Return the paragraph that names a report's GPU and toolchain."""
    return f"{report['device']}; {report['toolchain']}.\n\n"


def headlines(report: Report, planted_bugs: Report) -> str:
    workloads = {(w["name"], w["precision"]): w for w in report["workloads"]}

    def row(w: Report) -> list[str]:
        best = min(peers_of(w, "bfloat16") + peers_of(w, "fp8"), key=lambda peer: peer.ms)
        theirs = f"{best}: {best.ms:.1f} ms in {best.gib:.1f} GiB"
        ours = f"{w['ms']:.1f} ms in {w['peak_gib']:.1f} GiB"
        label = "The same in FP8" if w["precision"] == "fp8" else HEADLINES[w["name"]]
        return [label, ours, theirs, f"{best.ms / w['ms']:.1f}×"]

    keys = product(HEADLINES, ("fast", "fp8"))
    rows = [row(workloads[key]) for key in keys if key in workloads]
    strict, fast = (workloads["rwkvx-small", precision] for precision in ("strict", "fast"))
    statuses = [bug["status"] for bug in planted_bugs["bugs"]]
    headings = [f"On an {report['device']}", "gradgate", "Best peer", "Speed-up"]
    return (
        f"{table(headings, rows)}\n"
        f"An RWKV-X of 35 M parameters takes {fast['ms']:.1f} ms forward and backward on 512 "
        f"tokens, or {strict['ms']:.1f} ms in float32,\nwhere the gate's worst error is "
        f"{strict['gate_error']:.1e}. The gate catches {statuses.count('caught')} of "
        f"{len(statuses)} planted bugs.\n"
    )


def parity(report: Report) -> str:
    def row(precision: str, kind: str) -> list[str]:
        checks = [
            case["worst"][kind] | {"case": case["name"]}
            for case in report["cases"]
            if case["precision"] == precision and kind in case["worst"]
        ]
        worst, tensors = max(checks, key=share_of_bound), sum(check["of"] for check in checks)
        figures = f"{worst['error']:.1e}", f"{worst['bound']:.1e}"
        where = f"`{worst['tensor']}` in `{worst['case']}`"
        return [CHECKS[precision, kind], f"{tensors:,}", where, *figures]

    passed = [case["passed"] for case in report["cases"]]
    headings = ["Check", "Tensors", "Closest to its bound", "Error", "Bound"]
    verdict = f"{sum(passed)} of {len(passed)} cases passed, counting each precision.\n"
    return f"{card(report)}{table(headings, (row(*check) for check in CHECKS))}\n{verdict}"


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
    return card(report) + table(headings, map(row, report["workloads"]))


def portable(report: Report, own: Report) -> str:
    """Tabulate the portable kernels' times against those of the GPU's `own` kernels."""
    own_ms = {(w["name"], w["precision"]): w["ms"] for w in own["workloads"]}

    def row(w: Report) -> list[str]:
        ratio = w["ms"] / own_ms[w["name"], w["precision"]]
        return [f"`{w['name']}`", w["precision"], f"{w['ms']:.2f}", f"{ratio:.2f}×"]

    headings = ["Workload", "Precision", "Portable, ms", "Of the usual time"]
    return table(headings, map(row, report["workloads"]))


def peers_of(w: Report, precision: str) -> list[Peer]:
    """List a workload's peers in a precision, fastest first."""
    found = []
    for key, ms in w["peers"].items():
        name, space, variant = key.partition(" ")
        if (peer := PEERS[name]).precision == precision:
            version = f"{w['peer_versions'][key][peer.package]}{space}{variant}"
            found.append(Peer(peer.title, ms, w["peer_gib"][key], version))
    return sorted(found, key=lambda peer: peer.ms)


def with_peers(report: Report) -> list[tuple[Report, str, list[Peer]]]:
    """List each workload's matches that have peers, with the match's name and those peers."""
    return [
        (w, match, found)
        for w in report["workloads"]
        for (ours, theirs), match in MATCHES.items()
        if w["precision"] == ours and (found := peers_of(w, theirs))
    ]


def peers(report: Report) -> str:
    def row(w: Report, match: str, found: list[Peer]) -> list[str]:
        best, *others = found
        memory = f"{w['peak_gib'] / best.gib:.0%} of {best.gib:.1f} GiB"
        figures = f"{best.ms:.4g}", f"{best.ms / w['ms']:.2f}×", memory
        rest = ", ".join(f"{peer}: {peer.ms:.4g}" for peer in others)
        return [f"`{w['name']}`", match, str(best), *figures, rest]

    headings = ["Workload", "In", "Best peer", "Its ms", "Speed-up", "Our memory", "Others, ms"]
    return table(headings, (row(*match) for match in with_peers(report)))


def peers_chart(report: Report) -> str:
    def row(w: Report, best: Peer) -> Comparison:
        ours = "gradgate in FP8" if w["precision"] == "fp8" else "gradgate"
        return Comparison(w["name"], ours, w["ms"], str(best), best.ms)

    rows = [row(w, found[0]) for w, _, found in with_peers(report)]
    return chart(f"Time of a step on an {report['device']}, in bfloat16 unless it says FP8", rows)


def floors(report: Report) -> str:
    def rows(w: Report) -> Iterable[list[str]]:
        times, least = w["profile"]["kernels"], w["profile"]["floors"]
        main = (kernel for kernel, ms in times.items() if ms >= MAIN_SHARE * sum(times.values()))
        for place, kernel in enumerate(main):
            ms, floor = times[kernel], least[kernel]
            figures = f"{ms:.2f}", f"{floor:.2f}", f"{ms / floor:.1f}×"
            yield ["" if place else f"`{w['name']}`, {w['precision']}", f"`{kernel}`", *figures]

    profiled = (w for w in report["workloads"] if (w["name"], w["precision"]) in PROFILED)
    headings = ["Workload", "Kernel", "ms", "Floor, ms", "Distance"]
    fast, fp8 = report["ceilings"]["fast"], report["ceilings"]["fp8"]
    return (
        f"{table(headings, (row for w in profiled for row in rows(w)))}\n"
        f"The floors are at the rates that the same run measured: {fast['bytes_per_s'] / 1e12:.1f} "
        f"TB/s, and {fast['flops_per_s'] / 1e12:.0f} TFLOP/s.\nFor `fp8` they were measured again: "
        f"{fp8['flops_per_s'] / 1e12:.0f} TFLOP/s in bfloat16, and "
        f"{fp8['fp8_flops_per_s'] / 1e12:,.0f} in FP8.\n"
    )


def fp8_scaling(report: Report) -> str:
    def row(name: str, x: Report) -> list[str]:
        errors = f"{x['logprob_error']:.3f}", f"{x['gradient_error']:.0%}"
        return [name, f"{x['loss'] / report['loss'] - 1:+.2%}", *errors]

    headings = ["A scale for", "Loss", "Error of log-probabilities", "Error of gradients"]
    return table(headings, (row(*item) for item in report["scalings"].items()))


def fuzz(*reports: Report) -> str:
    def row(report: Report) -> list[str]:
        failed = sum(subject["failure"] is not None for subject in report["subjects"].values())
        counts = str(report["seed"]), f"{report['cases']:,}", str(failed)
        return [report["device"], *counts, f"{report['excused'] / report['cases']:.1%}"]

    return table(["Device", "Seed", "Cases", "Failed", "Excused"], map(row, reports))


def planted(report: Report) -> str:
    def row(label: str, bugs: Sequence[Report]) -> list[str]:
        caught = [bug["backend"] for bug in bugs if bug["status"] == "caught"]
        return [label, *map(str, (len(bugs), caught.count("cuda"), caught.count("emulated")))]

    bugs = report["bugs"]
    files = {"kernels and headers": (".cu", ".cuh"), "launchers, wiring and graph": (".py",)}
    return card(report) + table(
        ["Edits to", "Bugs", "Caught on the GPU", "Caught on the emulator"],
        (row(x, [bug for bug in bugs if bug["file"].endswith(files[x])]) for x in files),
    )
