"""Reads a workload from the command line and prints its time."""

import json
import os
import sys

from gradgate.parity.bench.launch_peer import Spec
from gradgate.parity.peers import process
from gradgate.parity.peers.rwkv_lm import checkout

DELTA_PEERS = process.extra("delta-peers")
ON_GITHUB = "install it from https://github.com/"
# Each peer's packages, and where they come from.
PACKAGES = {
    "flash-qla": (("torch", "flash_qla", "tilelang"), DELTA_PEERS),
    "fla": (("torch", "fla", "triton"), DELTA_PEERS),
    "fla-tilelang": (("torch", "fla", "tilelang"), DELTA_PEERS),
    "flash-moba": (("torch", "flash_moba", "triton"), f"{ON_GITHUB}mit-han-lab/flash-moba"),
    "wind-rwkv": (("torch", "wind_rwkv", "ninja"), f"{ON_GITHUB}johanwind/wind_rwkv"),
    "cudnn": (("torch",), process.extra("peers")),
}


def main(spec: Spec) -> None:
    peer, timing = spec["peer"], f"{__package__}.timing"
    # Left alone, flash-linear-attention hands its work to whichever of these is installed.
    os.environ["FLA_FLASH_QLA"] = "0"
    if spec["kind"] == "wkv":
        os.environ["FLA_TILELANG"] = "1" if peer == "fla-tilelang" else "0"
    if peer == "rwkv-lm-wkv":
        process.respond(lambda: checkout.answer(spec, timing))
    else:
        packages, remedy = PACKAGES[peer]
        process.respond(lambda: process.answer(spec, packages, timing, remedy))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Usage: python -m gradgate.parity.peers.ops SPEC_JSON")
    main(json.loads(sys.argv[1]))
