"""Reads a workload from the command line and prints its time."""

import json
import os
import sys

from gradgate.parity.bench.launch_peer import Spec
from gradgate.parity.peers import process

PACKAGES = {"flash-qla": ("torch", "flash_qla", "tilelang"), "fla": ("torch", "fla", "triton")}


def main(spec: Spec) -> None:
    os.environ["FLA_FLASH_QLA"] = "0"  # or flash-linear-attention would hand its work to FlashQLA
    packages, timing = PACKAGES[spec["peer"]], f"{__package__}.timing"
    process.respond(lambda: process.answer(spec, packages, timing, "delta-peers"))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Usage: python -m gradgate.parity.peers.delta_rule SPEC_JSON")
    main(json.loads(sys.argv[1]))
