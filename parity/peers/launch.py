"""Runs a peer in a process of its own, so that it shares neither memory nor libraries with us."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import parity

PATIENCE_S = 300


def run_peer(name: str, spec: dict[str, Any]) -> dict[str, Any]:
    """-> {"ms": ...} or {"error": ...}."""
    try:
        done = subprocess.run(
            [sys.executable, "-m", f"parity.peers.{name}", json.dumps(spec)],
            cwd=Path(parity.__path__[0]).parent,
            capture_output=True,
            text=True,
            check=False,
            timeout=PATIENCE_S,
        )
    except subprocess.TimeoutExpired:
        return {"error": f"It gave no answer within {PATIENCE_S} s."}
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        return {"error": f"It ended with status {done.returncode}: {last_line}"}
    return dict(json.loads(done.stdout.splitlines()[-1]))
