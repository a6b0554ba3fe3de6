"""Runs a peer's delta rule on random data, holds it against the oracle, and times it."""

import traceback
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradgate.oracle.ops.attention import share_heads_backward, share_heads_forward
from gradgate.oracle.ops.delta_rule import delta_rule_backward, delta_rule_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.peers.pytorch.timing import Spec, time_steps

# Each peer's module, and its fastest settings.
PEERS: dict[str, tuple[str, dict[str, Any]]] = {
    "flash-qla": ("flash_qla", {}),
    "fla": ("fla.ops.gated_delta_rule", {"disable_recompute": True}),
}
RESULTS = ("y", "dq", "dk", "dv", "dbeta", "dg")
BOUND = 0.05  # on a result's relative L2 error: it is to catch miscompiled kernels, not rounding


class WrongResultError(Exception):
    """The peer did not compute the delta rule, so its time means nothing."""


class Passes:
    """Both passes of a peer's kernel, on inputs that are drawn like those of a `DeltaCase`."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        module, self._options = PEERS[spec["peer"]]
        self._kernel, self._group = import_module(module).chunk_gated_delta_rule, spec["group"]
        B, T, H, N = (spec[size] for size in "BTHN")
        torch.manual_seed(0)
        keys = (torch.randn(B, T, H // self._group, N, device=device) for _ in "qk")
        q, k = (torch.nn.functional.normalize(x, dim=-1).bfloat16() for x in keys)
        v, self._dy = (torch.randn(B, T, H, N, device=device).bfloat16() for _ in range(2))
        beta = torch.rand(B, T, H, device=device)
        g = -torch.empty_like(beta).uniform_(*spec["decays"]).exp()
        self._inputs = {"q": q, "k": k, "v": v, "beta": beta, "g": g}
        self._expected = self._oracles_results()

    def __call__(self) -> list[Tensor]:
        inputs = {name: x.detach().requires_grad_() for name, x in self._inputs.items()}
        y, _ = self._kernel(**inputs, **self._options)
        return [y.detach(), *torch.autograd.grad(y, list(inputs.values()), self._dy)]

    def check(self, results: list[Tensor]) -> None:
        for name, result, expected in zip(RESULTS, results, self._expected, strict=True):
            error = np.linalg.norm(self._sample(result) - expected) / np.linalg.norm(expected)
            if not (error < BOUND and result.isfinite().all()):
                raise WrongResultError(f"Its {name} is not finite, or is off by {error:.1e}.")

    def _sample(self, x: Tensor) -> Array:
        """Take the last row's last key head, or the value heads that share it."""
        heads = self._group if x.shape[2] == self._dy.shape[2] else 1
        return x[-1:, :, -heads:].float().cpu().numpy()

    def _oracles_results(self) -> list[Array]:
        q, k, v, beta, g, dy = map(self._sample, (*self._inputs.values(), self._dy))
        _, T, H, N = v.shape
        inputs = share_heads_forward(q, H), share_heads_forward(k, H), v, beta, g
        zero, positions = np.zeros((1, H, N, N), v.dtype), np.arange(T)[None]
        y, states = delta_rule_forward(*inputs, zero, positions)
        dq, dk, *others, _ = delta_rule_backward(dy, zero, states, *inputs, positions)
        return [y, share_heads_backward(dq, H), share_heads_backward(dk, H), *others]


def measure(spec: Spec, device: torch.device, wait_for_turn: Callable[[], None]) -> dict[str, Any]:
    """Time both passes. The memory is that of eager ones, since a graph keeps a pool of its own."""
    passes = Passes(spec, device)
    passes.check(passes())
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
