"""Finds a failed case's root cause, from which its other failures may follow."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gradgate.parity.compare.kinds import ADAMW, COSINE, GRAPH, L2WRAP, LAUNCH, MODEL, MUON, OPS
from gradgate.parity.compare.metric import Check
from gradgate.parity.report.layers import layer_of

# What it means if every op is right and this kind of check fails.
MEANINGS = {
    MODEL: "the ops are wired wrongly, or errors below their bounds add up",
    COSINE: "the ops are wired wrongly, or read a stale bfloat16 copy",
    L2WRAP: "L2Wrap's weight does not reach the loss's kernel as it should",
    GRAPH: "the graph does not compute what its ops do one by one: look for memory that is reused "
    "too soon, a missing wait between streams, a stale copy of the weights or a frozen value",
    ADAMW: "the update is given the wrong rate, settings, moments or gradients",
    MUON: "the update is given the wrong rate, scale or matrix, or Newton-Schulz is wired wrongly",
}


@dataclass(frozen=True)
class Diagnosis:
    """The failed `check` that reports show as the culprit, with its `name` there and the evidence.

    `facts` are in reading order. `op` is empty if no op departs from its reference.
    """

    name: str
    check: Check
    headline: str
    facts: dict[str, str]
    op: str = ""
    layer: str = ""

    def __str__(self) -> str:
        return " ".join([f"{self.headline}.", *(f"{k}: {x}." for k, x in self.facts.items())])

    def as_json(self) -> dict[str, Any]:
        origin, error_map = self.check.origin if self.op else None, self.check.error_map
        return {
            "check": self.name,
            "op": self.op or None,
            "result": self.check.name.removeprefix(f"{self.op}.") if self.op else None,
            "step": (origin and origin.step) or None,
            "call": origin and origin.call,
            "phase": origin and origin.phase,
            "layer": self.layer or None,
            "position": error_map and error_map.position.coordinates,
            "edges": list(error_map.position.edges or ()) if error_map else [],
            "summary": str(self),
        }


def diagnose(groups: Mapping[str, Sequence[Check]], layers: Sequence[str]) -> Diagnosis | None:
    """Blame the first wrong op, or else the wiring. The ops' checks must be in running order."""
    failed = {kind: [c for c in checks if not c.passed] for kind, checks in groups.items()}
    ops = [check for check in failed.get(OPS, ()) if check.origin]
    if departed := [check for check in ops if not check.void]:
        return _blame_op(departed)
    replayed = any(check.origin for check in groups.get(OPS, ()))
    order = dict.fromkeys([MODEL, COSINE, GRAPH, ADAMW, *failed])  # AdamW is given the graph's
    for kind in order:
        if checks := [check for check in failed.get(kind, ()) if not check.origin]:
            if replayed:
                return _blame_wiring(kind, checks, layers, ops)
            name = checks[0].full_name(kind)
            return Diagnosis(name, checks[0], f"{checks[0].name} fails", _evidence(checks[0]))
    return _blame_wiring(OPS, ops[:1], (), ops) if ops else None


def _blame_op(departed: Sequence[Check]) -> Diagnosis:
    check, origin = departed[0], departed[0].origin
    assert origin
    results = [c for c in departed if c.origin == origin]
    result, *others = dict.fromkeys(c.name.removeprefix(f"{origin.op}.") for c in results)
    if result == LAUNCH:
        headline, facts = f"{origin.op} is the first op that fails, with a fault in its launch", {}
    else:
        headline = f"{origin.op} is the first op that departs from its reference"
        facts = {"Result": f"{result}; also {', '.join(others)}" if others else result}
    facts |= {"When": str(origin)} | _evidence(check)
    if origin.unchecked:
        facts["It reads"] = f"{origin.unchecked}, which no reference checks by itself"
    return Diagnosis(check.full_name(OPS), check, headline, facts, origin.op, origin.layer)


def _blame_wiring(
    kind: str, failed: Sequence[Check], layers: Sequence[str], void: Sequence[Check]
) -> Diagnosis:
    """Blame the last layer with a wrong gradient, since that spreads to every earlier layer."""
    ranks = {layer: rank for rank, layer in enumerate(layers)}
    check, layer = max(failed, key=lambda c: c.share), ""
    facts = {"Meaning": MEANINGS[kind]} if kind in MEANINGS else {}
    forward = [c for c in failed if c.name == "loss" or c.name.startswith("logits")]
    gradients = [c for c in failed if "." in c.name and layer_of(c.name) in ranks]
    if forward:
        check = max(forward, key=lambda c: (c.name != "loss", c.share))
        facts["Layer"] = "any, since the forward pass is already wrong"
    elif gradients and kind in (MODEL, COSINE, L2WRAP, GRAPH):
        check = max(gradients, key=lambda c: (ranks[layer_of(c.name)], c.share))
        layer = layer_of(check.name)
        facts["Layer"] = f"{layer} is the last with wrong gradients, so the first in backward order"
    if void and (origin := void[0].origin):
        facts["First op without usable inputs"] = (
            f"{origin.op}, {origin}; its reference is all zero or not finite"
        )
    name = check.full_name(kind)
    headline = f"No op departs from its reference, but {name} fails"
    return Diagnosis(name, check, headline, facts | _evidence(check), layer=layer)


def _evidence(check: Check) -> dict[str, str]:
    detail = check.detail.removeprefix(f"{check.origin}; ").removesuffix(".")
    if math.isfinite(check.error):
        detail = f"{check.error:.1e} against a bound of {check.bound:.1e}"
    elif check.error_map:
        detail = detail.partition(", the first at")[0]
    facts = {"Error": detail}
    if check.error_map:
        facts |= {"Position": str(check.error_map.position), "Pattern": check.error_map.pattern}
    return {name: fact for name, fact in facts.items() if fact}
