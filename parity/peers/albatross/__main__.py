"""Reads a workload from the command line and prints its time."""

import json
import sys

from gradgate.parity.bench.launch_peer import Spec
from gradgate.parity.peers import process
from gradgate.parity.peers.albatross import checkout


def main(spec: Spec) -> None:
    process.respond(lambda: checkout.answer(spec, f"{__package__}.timing"))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Usage: python -m gradgate.parity.peers.albatross SPEC_JSON")
    main(json.loads(sys.argv[1]))
