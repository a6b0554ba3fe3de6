"""Run the gate's whole-model cases on many seeds, none of which may fail right kernels.

    python -m scripts.false_alarms docs/figures/seeds.json

The cases take turns with seeds from 1 up, each pair in both precisions.
"""

import argparse
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

from gradgate.gpu.runtimes import open_runtime
from gradgate.parity.compare import kinds
from gradgate.parity.gate.cases import CASES, PRECISIONS
from gradgate.parity.gate.cases.model import ModelCase
from gradgate.parity.gate.run import ran_on, run_case
from gradgate.parity.gate.variants import Case, Forced, InFp8, applies

opened = cache(open_runtime)


def is_whole_model(case: Case) -> bool:
    if isinstance(case, Forced | InFp8):
        return is_whole_model(case.case)
    return isinstance(case, ModelCase)


def run_pair(backend: str, case: Case, seed: int) -> dict[str, Any]:
    runtime = opened(backend)
    results = [run_case(case, runtime, p, seed) for p in PRECISIONS if applies(case, runtime, p)]
    cosines = [check.share for x in results for check in x.groups.get(kinds.COSINE, ())]
    failures = [f"{case.name} at seed {seed}: {x.culprit}" for x in results if not x.passed]
    return ran_on(runtime) | {"failures": failures, "cosine": max(cosines, default=0)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("json", type=Path)
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--seeds", type=int, default=17)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    options = parser.parse_args()

    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    cases = list(filter(is_whole_model, CASES.values()))
    pairs = [(case, seed) for seed in range(1, options.seeds + 1) for case in cases]
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        done = list(pool.map(partial(run_pair, options.backend), *zip(*pairs, strict=True)))
    report = done[0] | {
        "cases": len(cases),
        "seeds": options.seeds,
        "failures": [failure for pair in done for failure in pair["failures"]],
        "cosine": round(max(pair["cosine"] for pair in done), 3),  # the largest share of a bound
    }
    options.json.write_text(json.dumps(report, indent=1) + "\n")
    print(*report["failures"], f"{len(report['failures'])} of {len(pairs)} pairs failed.", sep="\n")
    return bool(report["failures"])


if __name__ == "__main__":
    sys.exit(main())
