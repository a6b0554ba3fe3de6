"""Condense a full report of `gradgate parity --json` into the record that docs/figures keeps.

    python -m scripts.record_figure runs/parity.json docs/figures/parity.json

A record has one line for each case, planted bug or surviving mutant, sorted by name, so that its
diffs are small.
"""

import json
import math
import sys
from collections import Counter
from pathlib import Path
from typing import Any

Report = dict[str, Any]

BUG_KEYS = "name", "file", "status", "backend", "named"


def share_of_bound(check: Report) -> float:
    """Return the error over its bound. A null error is one that could not be measured."""
    error, bound = check["error"], check["bound"]
    return 0 if error == 0 else error / bound if error and bound else math.inf


def condense_case(case: Report) -> Report:
    """Keep the verdict and, for each kind of check, its worst tensor and how many there were."""
    kinds: dict[str, list[Report]] = {}
    for name, error in case["errors"].items():
        kind, tensor = name.split(" ", 1) if " " in name else ("model", name)
        check = {"tensor": tensor, "error": error, "bound": case["bounds"][name]}
        kinds.setdefault(kind, []).append(check)
    worst = {
        k: max(checks, key=share_of_bound) | {"of": len(checks)} for k, checks in kinds.items()
    }
    return {key: case[key] for key in ("name", "precision", "passed")} | {"worst": worst}


def record(report: Report) -> str:
    """Return the record of the gate's report, the planted bugs' or the mutants', as JSON."""
    if "bugs" in report:
        key, rows = "bugs", [{name: bug[name] for name in BUG_KEYS} for bug in report["bugs"]]
    elif "mutants" in report:
        key, rows = "mutants", [x for x in report["mutants"] if x["verdict"] != "caught"]
        caught = Counter(x["kind"] for x in report["mutants"] if x["verdict"] == "caught")
        report = report | {"caught": dict(caught.most_common())}
    else:
        key, rows = "cases", [condense_case(case) for case in report["cases"]]
    header = json.dumps({name: value for name, value in report.items() if name != key})
    lines = ",\n".join(sorted(map(json.dumps, rows)))
    return f'{header.removesuffix("}")}, "{key}": [\n{lines}\n]}}\n'


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("Usage: python -m scripts.record_figure FULL.json RECORD.json")
    full, target = map(Path, sys.argv[1:])
    target.write_text(record(json.loads(full.read_text("utf-8"))), "utf-8")
