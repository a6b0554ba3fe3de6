"""cuDNN's causal attention, through PyTorch."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradgate.oracle.ops.attention import attention_backward, attention_forward, causal_mask
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.bench.launch_peer import Spec
from gradgate.parity.peers.ops.passes import Passes
from gradgate.parity.peers.pytorch.model import attention

BACKEND = SDPBackend.CUDNN_ATTENTION


class Attention(Passes):
    """Its tensors are laid out head by head, as PyTorch's attention has them."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        shape = [spec[size] for size in "BHTN"]
        q, k, v, self.dy = (
            torch.randn(shape, device=device).bfloat16().transpose(1, 2) for _ in range(4)
        )
        self.inputs = {"q": q, "k": k, "v": v}

    def forward(self, x: dict[str, Tensor]) -> Tensor:
        with sdpa_kernel(BACKEND):
            return attention(**x)

    def oracles_results(self, dy: Array, *inputs: Array) -> list[Array]:
        q, k, v = inputs
        y, p = attention_forward(q, k, v, causal_mask(np.arange(q.shape[1])[None]))
        return [y, *attention_backward(dy, p, q, k, v)]
