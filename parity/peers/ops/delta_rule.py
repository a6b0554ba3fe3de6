"""The gated delta rule of FlashQLA or of flash-linear-attention."""

from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradgate.oracle.ops.attention import share_heads_backward, share_heads_forward
from gradgate.oracle.ops.delta_rule import delta_rule_backward, delta_rule_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.bench.launch_peer import Spec
from gradgate.parity.peers.ops.passes import Passes

# Each peer's module, and its fastest settings.
PEERS: dict[str, tuple[str, dict[str, Any]]] = {
    "flash-qla": ("flash_qla", {}),
    "fla": ("fla.ops.gated_delta_rule", {"disable_recompute": True}),
}


class DeltaRule(Passes):
    """Its inputs are drawn like those of a `DeltaCase`."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        module, self._options = PEERS[spec["peer"]]
        self._kernel = import_module(module).chunk_gated_delta_rule
        B, T, H, N = (spec[size] for size in "BTHN")
        keys = (torch.randn(B, T, H // spec["group"], N, device=device) for _ in "qk")
        q, k = (torch.nn.functional.normalize(x, dim=-1).bfloat16() for x in keys)
        v, self.dy = (torch.randn(B, T, H, N, device=device).bfloat16() for _ in range(2))
        beta = torch.rand(B, T, H, device=device)
        g = -torch.empty_like(beta).uniform_(*spec["decays"]).exp()
        self.inputs = {"q": q, "k": k, "v": v, "beta": beta, "g": g}

    def forward(self, x: dict[str, Tensor]) -> Tensor:
        return self._kernel(**x, **self._options)[0]

    def oracles_results(self, dy: Array, *inputs: Array) -> list[Array]:
        q, k, v, beta, g = inputs
        _, T, H, N = v.shape
        shared = share_heads_forward(q, H), share_heads_forward(k, H), v, beta, g
        zero, positions = np.zeros((1, H, N, N), v.dtype), np.arange(T)[None]
        y, states = delta_rule_forward(*shared, zero, positions)
        dq, dk, *others, _ = delta_rule_backward(dy, zero, states, *shared, positions)
        return [y, share_heads_backward(dq, H), share_heads_backward(dk, H), *others]
