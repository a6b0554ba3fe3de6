"""Holds a peer's kernel against the oracle, and times it."""

import traceback
from collections.abc import Callable
from typing import Any

import torch

from gradgate.parity.bench.launch_peer import Spec
from gradgate.parity.peers.checks import WrongResultError
from gradgate.parity.peers.ops.attention import Attention
from gradgate.parity.peers.ops.delta_rule import DeltaRule
from gradgate.parity.peers.ops.moba import FlashMoba
from gradgate.parity.peers.ops.passes import Passes
from gradgate.parity.peers.ops.wkv import FlaWkv, RwkvLmWkv, TileLangWkv, WindWkv
from gradgate.parity.peers.timing import time_steps

KERNELS: dict[tuple[str, str], Callable[[Spec, torch.device], Passes]] = {
    ("flash-qla", "delta_rule"): DeltaRule,
    ("fla", "delta_rule"): DeltaRule,
    ("fla", "wkv"): FlaWkv,
    ("fla-tilelang", "wkv"): TileLangWkv,
    ("rwkv-lm-wkv", "wkv"): RwkvLmWkv,
    ("wind-rwkv", "wkv"): WindWkv,
    ("cudnn", "attention"): Attention,
    ("flash-moba", "moba"): FlashMoba,
}


def measure(spec: Spec, device: torch.device, wait_for_turn: Callable[[], None]) -> dict[str, Any]:
    """Time both passes. The memory is that of eager ones, since a graph keeps a pool of its own."""
    torch.manual_seed(0)
    passes = KERNELS[spec["peer"], spec["kind"]](spec, device)
    passes.check(passes())
    torch.cuda.empty_cache()
    wait_for_turn()
    answer = time_steps(passes, spec["steps"], device)
    try:
        replayed = time_steps(_captured(passes), spec["steps"], device)
    except (RuntimeError, WrongResultError):
        traceback.print_exc()
        return answer | {"variant": "eager"}
    return answer | {"ms": min(answer["ms"], replayed["ms"])}


def _captured(passes: Passes) -> Callable[[], None]:
    """Capture the passes, and check that a replay computes every result."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = passes()
    for result in results:
        result.fill_(torch.nan)
    graph.replay()
    passes.check(results)
    return graph.replay
