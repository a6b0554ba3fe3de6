"""Reads a workload from the command line and prints its time."""

import gc
import json
import os
import sys
import traceback
from contextlib import redirect_stdout
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from gradgate.parity.bench.launch_peer import OUT_OF_MEMORY, READY

COMMON = ("peft", "transformers", "torch")
# In the order of import: Unsloth patches the others, so it has to be first.
PACKAGES = {
    "peft": COMMON,
    "peft-liger": ("liger_kernel", "triton", *COMMON),
    "unsloth": ("unsloth", "unsloth_zoo", "triton", *COMMON),
}
OFFLINE = {"HF_HUB_OFFLINE": "1", "UNSLOTH_AUTO_INSTALL": "0", "UNSLOTH_DISABLE_STATISTICS": "1"}
FEW_TOKENS = 256  # up to here Unsloth waits for the host, unless it captures its blocks as graphs


def answer(spec: dict[str, Any]) -> dict[str, Any]:
    packages = PACKAGES[spec["peer"]] + (("bitsandbytes",) if spec["config"]["quantize"] else ())
    if missing := [package for package in packages if not find_spec(package)]:
        return {"error": f"It lacks {', '.join(missing)}; install the `lora-peers` extra."}
    gc.disable()  # collecting what the imports make would take seconds, and free nothing
    import_module(packages[0])
    import torch

    if not torch.cuda.is_available():
        return {"error": f"PyTorch {torch.__version__} finds no GPU."}

    from gradgate.parity.peers.lora.timing import measure

    gc.freeze()
    gc.enable()
    versions = {package: version(package) for package in packages}
    return measure(spec, torch.device("cuda", 0), wait_for_turn) | {"versions": versions}


def wait_for_turn() -> None:
    print(json.dumps(READY), file=sys.__stdout__, flush=True)
    sys.stdin.read()


def main(spec: dict[str, Any]) -> None:
    os.environ.update(OFFLINE)
    if spec["B"] * spec["T"] <= FEW_TOKENS:
        os.environ.setdefault("UNSLOTH_BLOCK_CUDAGRAPHS", "1")
    try:
        with redirect_stdout(sys.stderr):
            result = answer(spec)
    except Exception as error:  # PyTorch's messages begin with the cause and end with advice
        traceback.print_exc()
        cause = str(error).strip().partition("\n")[0]
        failure = {"error": f"{type(error).__name__}: {cause}"}
        result = OUT_OF_MEMORY if "out of memory" in str(error) else failure
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Usage: python -m gradgate.parity.peers.lora SPEC_JSON")
    main(json.loads(sys.argv[1]))
