"""The tables of docs/ranks.md: what `scripts.scaling` measured, and what follows from it."""

import math
from typing import Any, NamedTuple

Report = dict[str, Any]
Table = tuple[list[str], list[list[str]]]


class Network(NamedTuple):
    """An assumed interconnect: a ring's bandwidth in GB/s, and each hop's latency in µs."""

    name: str
    ranks: int
    bandwidth: float
    hop: float


NETWORKS = (
    Network("8, NVLink", 8, 300, 3),
    Network("8, PCIe", 8, 20, 5),
    Network("64, InfiniBand", 64, 150, 5),
    Network("64, Ethernet", 64, 10, 10),
)
SCATTER_GB_PER_S = 2  # at which the first rank sends the others their batches
BYTES_PER_TOKEN = 12


def expected_ms(alone: Report, tokens: int, network: Network) -> float:
    """Estimate a step on `network` from one rank's step of `tokens` without collectives."""
    others = network.ranks - 1

    def collective(nbytes: int) -> float:
        return others * (nbytes / network.ranks / network.bandwidth / 1e6 + network.hop / 1e3)

    reduced = 0.0
    for complete, nbytes in zip(alone["complete_ms"], alone["reduced_bytes"], strict=True):
        reduced = max(reduced, complete) + collective(nbytes)
    update = alone["ms"] - alone["complete_ms"][-1]
    host = alone["batches_ms"] + others * tokens * BYTES_PER_TOKEN / SCATTER_GB_PER_S / 1e6
    return max(reduced + collective(0) + update + collective(alone["gathered_bytes"]), host)


def one_rank(report: Report) -> Table:
    headings = ["Workload", "Plain, ms", "One rank, ms", "Cost", "State error", "Loss error"]
    return headings, [
        [
            f"`{w['name']}`",
            *(f"{w[key]:.2f}" for key in ("plain_ms", "one_rank_ms")),
            f"{w['one_rank_ms'] / w['plain_ms'] - 1:+.1%}",
            *(f"{w[key]:.1e}" for key in ("state_error", "loss_error")),
        ]
        for w in report["workloads"]
        if "plain_ms" in w
    ]


def shards(report: Report) -> Table:
    def row(w: Report) -> list[str]:
        few, many = w["first_of"]["8"], w["first_of"]["64"]
        return [
            f"`{w['name']}`",
            " × ".join(f"{size:,}" for size in w["shape"]),
            f"{few['ms']:,.1f}, {many['ms']:,.1f}",
            f"{few['peak_gib']:.1f}, {many['peak_gib']:.1f}",
            f"{len(few['complete_ms'])}, from {few['complete_ms'][0] / few['ms']:.0%}",
            f"{sum(few['reduced_bytes']) / 1e6:,.0f}, {few['gathered_bytes'] / 1e6:,.0f}",
        ]

    headings = [
        "Workload",
        "Micro-batches × rows × tokens",
        "ms, of 8 and 64",
        "Peak GiB, of 8 and 64",
    ]
    headings += ["Buckets, and when the first is complete", "MB reduced and gathered"]
    return headings, list(map(row, report["workloads"]))


def expected_scaling(report: Report) -> Table:
    def cell(w: Report, network: Network) -> str:
        alone = w["first_of"][str(network.ranks)]
        ms = expected_ms(alone, math.prod(w["shape"]), network)
        return f"{ms:,.0f} ms, {network.ranks * alone['ms'] / ms:.1f}×"

    assumed = ["assumed", *(f"{n.bandwidth} GB/s, {n.hop} µs a hop" for n in NETWORKS)]
    rows = [[f"`{w['name']}`", *(cell(w, n) for n in NETWORKS)] for w in report["workloads"]]
    return ["GPUs, network", *(network.name for network in NETWORKS)], [assumed, *rows]
