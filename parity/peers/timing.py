"""Times a peer's steps, the same way for all of them."""

import gc
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from gradgate.parity.bench.launch_peer import OUT_OF_MEMORY, WARM_UPS, Answer, Spec

Workload = Callable[[], object]

FASTEST_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


def fitted(spec: Spec, time_model: Callable[[Spec], Answer]) -> Answer:
    """Time a model. If it does not fit, though it has the GPU alone, it recomputes activations."""
    with suppress(torch.OutOfMemoryError):
        return time_model(spec)
    if spec["alone"] and not spec["recompute"]:
        gc.collect()
        torch.cuda.empty_cache()
        with suppress(torch.OutOfMemoryError):
            return time_model({**spec, "recompute": True}) | {"variant": "recomputing"}
    return OUT_OF_MEMORY


def time_steps(workload: Workload, steps: int, device: torch.device) -> dict[str, Any]:
    """Return the median ms and, on a GPU, the allocator's peak GiB, both after the warm-ups."""

    def seconds() -> float:
        start = time.perf_counter()
        workload()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    for _ in range(WARM_UPS):
        seconds()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    answer = {"ms": round(1e3 * statistics.median(seconds() for _ in range(steps)), 3)}
    if device.type == "cuda":
        answer["gib"] = round(torch.cuda.max_memory_allocated(device) / 2**30, 3)
    return answer
