"""Write the gate's HTML report for one planted bug. The README shows a picture of it."""

import sys
from pathlib import Path

from gradgate.backends import open_kernels
from gradgate.cli.reports import write_page
from gradgate.parity.gate.cases import CASES, PRECISIONS
from gradgate.parity.gate.run import run_case
from gradgate.parity.planted.catalogue import BUGS

BUG, CASE = "wkv-decay-of-state", "rwkvx-ragged"

if __name__ == "__main__":
    runtime = open_kernels("auto")
    runtime.edit = BUGS[BUG].edit
    results = [run_case(CASES[CASE], runtime, precision) for precision in PRECISIONS]
    write_page(Path(sys.argv[1]), f"The gate, {runtime.device}", results)
