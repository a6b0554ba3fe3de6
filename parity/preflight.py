"""The short gate that runs before training, and is remembered once it has passed."""

import contextlib
import gc
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import gpu
import oracle
import parity
from gpu.head import bucket_size
from gpu.runtimes.base import Runtime
from gpu.sources import cache_folder, digest
from oracle.spec.config import ModelConfig, Precision, RwkvConfig
from oracle.spec.errors import GradgateError
from parity.cases import case_like, gated_precisions
from parity.large_case import LargeCase


def gate_before_training(
    runtime: Runtime,
    config: ModelConfig,
    precision: Precision,
    shape: tuple[int, int],
    accumulation_steps: int,
    say: Callable[[str], None],
    recompute: bool = False,
) -> None:
    """A small model whole, then every op of this run's step at its largest shape."""
    step = _step_like(config, shape, accumulation_steps, recompute)
    key = digest(runtime.device, runtime.toolchain, source_digest(), precision, repr(step))
    receipt = cache_folder("gates") / key
    with contextlib.suppress(OSError):
        if receipt.read_text("ascii", "replace") == key:
            say(f"The gate has passed before with these kernels and sizes on {runtime.device}.")
            return

    say(f"Checking the kernels' gradients on {runtime.device} before the first step.")
    runs = [(case_like(config), p) for p in gated_precisions([precision])]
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


def _step_like(
    config: ModelConfig, shape: tuple[int, int], accumulation_steps: int, recompute: bool
) -> LargeCase:
    """As short and shallow as it can be and still launch everything that the run will."""
    rows, ignored = shape[0] * shape[1], 0
    if isinstance(config, RwkvConfig):  # three have a first, a middle and a last
        blocks, attention_blocks = min(config.rwkv_blocks, 3), min(config.attention_blocks, 1)
        config = replace(config, rwkv_blocks=blocks, attention_blocks=attention_blocks)
    else:
        # The first layer is quantised throughout, and the second keeps whatever any layer does.
        kept = sorted({f"model.layers.1.{m.split('.', 3)[-1]}" for m in config.unquantized})
        config = replace(config, layers=min(config.layers, 2), unquantized=tuple(kept))
        picked = (rows - 1) // bucket_size(rows) * bucket_size(rows)
        ignored = rows - picked + 1 if picked else 0  # the head takes the largest bucket, full
    steps = min(accumulation_steps, 3)
    name = "this run's step"
    return LargeCase(name, config, *shape, steps, ignored=ignored, recompute=recompute)


def source_digest() -> str:
    """Of the kernels, their launchers, the oracle and the gate itself."""
    folders = (Path(package.__path__[0]) for package in (gpu, oracle, parity))
    files = (file for folder in folders for file in sorted(folder.rglob("*")))
    sources = (file for file in files if file.suffix in (".py", ".cu", ".cuh", ".h"))
    return digest(*(file.read_text("utf-8") for file in sources))
