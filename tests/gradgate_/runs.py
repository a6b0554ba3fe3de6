"""Reading what a run has left in its folder."""

import json
import time
from pathlib import Path

import pytest


def metrics(folder="run"):
    """Every line must be strict JSON."""
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def wait_for_more_steps(process, folder="run"):
    """The process must live until it has taken several."""
    path = Path(folder, "metrics.jsonl")
    before = path.read_bytes().count(b"\n")
    while path.read_bytes().count(b"\n") < before + 20:
        assert process.poll() is None
        time.sleep(0.01)


def untimed(folder="run"):
    """The metrics without what depends on the clock, which no two runs share."""
    timed = ("tokens_per_s", "audit_error")
    return [{k: v for k, v in row.items() if k not in timed} for row in metrics(folder)]


def assert_same_steps(folder, expected, rel=None):
    for ours, theirs in zip(untimed(folder), untimed(expected), strict=True):
        assert ours == pytest.approx(theirs, rel=rel), (ours, theirs)


def files(folder="run"):
    found = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def outcome(folder="run"):
    """The last checkpoint, the adapter, and the metrics without their speeds."""
    found = files(folder)
    last = max(name for name in found if name.endswith(".h5"))
    kept = {name: data for name, data in found.items() if name == last or "adapter" in name}
    return kept, untimed(folder)


def in_memory(state):
    """The fields of an optimiser's state, with every tensor read."""
    return vars(state) | {"moments": {kind: dict(x) for kind, x in state.moments.items()}}
