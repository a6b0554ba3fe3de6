"""Times a peer's decoding step as a CUDA graph, under each of its settings."""

import gc
import sys
import traceback
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from gradgate.parity.bench.launch_peer import WARM_UPS, Answer
from gradgate.parity.peers.checks import WrongResultError
from gradgate.parity.peers.timing import time_steps

Step = Callable[[], Tensor]  # decodes and samples one token of each row, and returns the logits

STEPS_PER_SYNC = 8  # as in gradgate's own decoding


def fastest(variants: Mapping[str, Callable[[], Step]], steps: int, device: torch.device) -> Answer:
    """Build and time each variant's step, and answer with the fastest one's time and name.

    The name also lists the variants that failed, since one of those might have been faster.
    """
    answers, failed = {}, []
    for name, build in variants.items():
        try:
            answers[name] = time_token(build(), steps, device)
            print(f"{name}: {answers[name]}", file=sys.stderr)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            failed.append(name)
            if len(failed) == len(variants):
                raise
            traceback.print_exc()
        gc.collect()
    best = min(answers, key=lambda name: answers[name]["ms"])
    return answers[best] | {"variant": "; ".join([best, *(f"{name} failed" for name in failed)])}


def time_token(step: Step, steps: int, device: torch.device) -> Answer:
    """Return the median ms of one step, and the peak GiB with the graph's own memory."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    replay, logits = captured(step, device)
    memory = {}
    if device.type == "cuda":  # a replay allocates nothing, so the peak is that of the capture
        memory["gib"] = round(torch.cuda.max_memory_allocated(device) / 2**30, 3)

    def run() -> None:
        for _ in range(STEPS_PER_SYNC):
            replay()

    logits.fill_(torch.nan)
    ms = time_steps(run, steps, device)["ms"] / STEPS_PER_SYNC
    if not (logits.isfinite().all() and (logits.amax(-1) > logits.amin(-1)).all()):
        raise WrongResultError("Its logits were not finite, or all equal.")
    return {"ms": round(ms, 4)} | memory


def captured(step: Step, device: torch.device) -> tuple[Callable[[], object], Tensor]:
    """Return a function that replays the step, and the tensor that gets its result."""
    if device.type != "cuda":
        result = step()
        return lambda: result.copy_(step()), result
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):  # libraries set up their workspaces for each stream
        for _ in range(WARM_UPS):
            step()
    with torch.cuda.graph(graph, stream=stream):
        result = step()
    return graph.replay, result
