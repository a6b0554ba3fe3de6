"""The short gate that runs before training, and is remembered once it has passed."""

import contextlib
import gc
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import gpu
import oracle
import parity
from gpu.runtimes.base import Runtime
from gpu.sources import cache_folder, digest
from oracle.spec.config import Precision, RwkvConfig
from oracle.spec.errors import GradgateError
from parity.cases import CASES, gated_precisions
from parity.large_case import LargeCase


def gate_before_training(
    runtime: Runtime,
    config: RwkvConfig,
    precision: Precision,
    shape: tuple[int, int],
    accumulation_steps: int,
    say: Callable[[str], None],
) -> None:
    """A small model whole, then every op of this run's step at its real shape."""
    # Three RWKV blocks and three micro-batches have a first, a middle and a last, so more of
    # either would launch nothing new.
    shallow = replace(
        config,
        rwkv_blocks=min(config.rwkv_blocks, 3),
        attention_blocks=min(config.attention_blocks, 1),
    )
    step = LargeCase("this run's step", shallow, *shape, micro_batches=min(accumulation_steps, 3))
    key = digest(runtime.device, runtime.toolchain, source_digest(), precision, repr(step))
    receipt = cache_folder("gates") / key
    with contextlib.suppress(OSError):
        if receipt.read_text("ascii", "replace") == key:
            say(f"The gate has passed before with these kernels and sizes on {runtime.device}.")
            return

    say(f"Checking the kernels' gradients on {runtime.device} before the first step.")
    small = CASES["rwkvx-ragged"]
    runs = [(small, p) for p in gated_precisions([precision])]
    for case, case_precision in [*runs, (step, precision)]:
        result = case.run(runtime, case_precision)
        if not result.passed:
            name, check = result.failures[0]
            raise GradgateError(
                f"The gate failed on {case.name} in {case_precision}, so nothing was trained: "
                f"{name} has error {check.error:.1e} against a bound of {check.bound:.1e} "
                f"({check.detail})."
            )
    gc.collect()  # the run needs the cases' memory
    say("The gate passed.")
    with contextlib.suppress(OSError):  # without a cache, the gate just runs again next time
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.write_text(key, "ascii")


def source_digest() -> str:
    """Of the kernels, their launchers, the oracle and the gate itself."""
    folders = (Path(package.__path__[0]) for package in (gpu, oracle, parity))
    files = (file for folder in folders for file in sorted(folder.rglob("*")))
    sources = (file for file in files if file.suffix in (".py", ".cu", ".cuh", ".h"))
    return digest(*(file.read_text("utf-8") for file in sources))
