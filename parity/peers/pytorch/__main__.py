"""Reads a workload from the command line and prints its time."""

import json
import sys

from gradgate.parity.bench.launch_peer import Spec
from gradgate.parity.peers import process


def main(spec: Spec) -> None:
    timing = f"{__package__}.timing"
    process.respond(lambda: process.answer(spec, ("torch",), timing, process.extra("peers")))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Usage: python -m gradgate.parity.peers.pytorch SPEC_JSON")
    main(json.loads(sys.argv[1]))
