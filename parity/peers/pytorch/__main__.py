"""Reads a workload from the command line and prints its time."""

import json
import sys
from typing import Any


def answer(spec: dict[str, Any]) -> dict[str, Any]:
    try:
        import torch
    except (ImportError, OSError):
        return {"error": "PyTorch is missing or cannot load; install the `peers` extra."}
    if not torch.cuda.is_available():
        return {"error": f"PyTorch {torch.__version__} finds no GPU."}

    from gradgate.parity.peers.pytorch.timing import measure

    torch.set_float32_matmul_precision("high")  # tensor cores for the few float32 matmuls
    versions = {"torch": torch.__version__, "cudnn": str(torch.backends.cudnn.version())}
    return measure(spec, torch.device("cuda")) | {"versions": versions}


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Usage: python -m gradgate.parity.peers.pytorch SPEC_JSON")
    print(json.dumps(answer(json.loads(sys.argv[1]))))
