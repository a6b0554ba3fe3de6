"""Times one peer alone and shows its messages: `python -m gradgate.parity.peers PEER WORKLOAD`."""

import json
import sys
from collections.abc import Sequence

from gradgate.parity.bench.launch_peer import run_peers
from gradgate.parity.bench.peer_table import PEERS
from gradgate.parity.bench.workloads import WORKLOADS


def main(arguments: Sequence[str]) -> int | str:
    """Print a line of JSON for each workload. Return the exit status, or an error message."""
    if len(arguments) < 2 or arguments[0] not in PEERS:
        return f"Usage: python -m gradgate.parity.peers {{{','.join(PEERS)}}} WORKLOAD..."
    peer, *names = arguments
    known = [name for name, workload in WORKLOADS.items() if peer in workload.peers]
    if unknown := [name for name in names if name not in known]:
        return f"{peer} does not run {unknown[0]}; choose from {', '.join(known)}."
    failed = False
    specs = {(peer, name): WORKLOADS[name].peer_spec() for name in names}
    for (_, name), answer in run_peers(specs, verbose=True):
        print(json.dumps({"peer": peer, "workload": name} | answer), flush=True)
        failed |= "error" in answer
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
