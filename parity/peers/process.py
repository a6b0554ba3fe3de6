"""A peer's side of `bench/launch_peer.py`: it imports its packages, takes its turn and answers."""

import gc
import json
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec

from gradgate.parity.bench.launch_peer import OUT_OF_MEMORY, READY, Answer, Spec

DISTRIBUTIONS = {"fla": "fla-core"}  # where one is not named after its package


def extra(name: str) -> str:
    return f"install the `{name}` extra"


def answer(spec: Spec, packages: Sequence[str], timing: str, remedy: str) -> Answer:
    """Import the first of the `packages`, then measure the workload with the module `timing`."""
    if missing := [package for package in packages if not find_spec(package)]:
        return {"error": f"It lacks {', '.join(missing)}; {remedy}."}
    gc.disable()  # collecting what the imports make would take seconds, and free nothing
    import_module(packages[0])
    import torch

    if not torch.cuda.is_available():
        return {"error": f"PyTorch {torch.__version__} finds no GPU."}
    measure = import_module(timing).measure
    gc.freeze()
    gc.enable()
    versions = {package: version(DISTRIBUTIONS.get(package, package)) for package in packages}
    versions["cudnn"] = str(torch.backends.cudnn.version())
    return measure(spec, torch.device("cuda", 0), wait_for_turn) | {"versions": versions}


def commit(checkout: str) -> str | None:
    """Return the commit of a peer's clone, or None if git cannot tell."""
    command = ["git", "-C", checkout, "rev-parse", "--short=7", "HEAD"]
    try:
        return subprocess.check_output(command, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def wait_for_turn() -> None:
    print(json.dumps(READY), file=sys.__stdout__, flush=True)
    sys.stdin.read()


def respond(work: Callable[[], Answer]) -> None:
    """Print the answer of `work`, or the cause of its failure, and nothing else."""
    try:
        with redirect_stdout(sys.stderr):
            result = work()
    except Exception as error:  # PyTorch's messages begin with the cause and end with advice
        traceback.print_exc()
        cause = str(error).strip().partition("\n")[0]
        failure = {"error": f"{type(error).__name__}: {cause}"}
        result = OUT_OF_MEMORY if "out of memory" in str(error) else failure
    print(json.dumps(result), flush=True)
