"""Reads a workload from the command line and prints its time."""

import json
import os
import sys

from gradgate.parity.bench.launch_peer import Spec
from gradgate.parity.peers import process
from gradgate.parity.peers.rwkv_lm import checkout


def main(spec: Spec) -> None:
    packages = ("torchao", "triton") if spec["peer"] == "rwkv-lm-fp8" else ()
    if packages:
        os.environ["RWKV_JIT_ON"] = "0"  # the layers of a TorchScript module cannot be replaced
    process.respond(lambda: checkout.answer(spec, f"{__package__}.timing", *packages))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Usage: python -m gradgate.parity.peers.rwkv_lm SPEC_JSON")
    main(json.loads(sys.argv[1]))
