"""The WKV of wind_rwkv, flash-linear-attention or RWKV-LM. Each takes the decay in its own form."""

from abc import abstractmethod
from importlib import import_module

import numpy as np
import torch
from torch import Tensor

from gradgate.oracle.ops.wkv import wkv_backward, wkv_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.layers import HEAD_SIZE
from gradgate.parity.bench.launch_peer import Spec
from gradgate.parity.peers.checks import SlowPathError
from gradgate.parity.peers.ops.passes import Passes
from gradgate.parity.peers.rwkv_lm import checkout

LARGEST_W = -0.5


class Wkv(Passes):
    """Its inputs are drawn like those of a `WkvCase`."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        shape = spec["B"], spec["T"], spec["H"], HEAD_SIZE
        r, k, v, self.dy, key = (torch.randn(shape, device=device).bfloat16() for _ in range(5))
        key = torch.nn.functional.normalize(key.float(), dim=-1)
        w = self.from_w(torch.empty_like(key).uniform_(-6, LARGEST_W))
        inputs = {"r": r, "w": w, "k": k, "v": v, "a": -key, "b": key * torch.rand_like(key)}
        self.inputs = {name: x.bfloat16() for name, x in inputs.items()}

    @abstractmethod
    def from_w(self, w: Tensor) -> Tensor:
        """Turn the oracle's w into what the kernel takes."""

    @abstractmethod
    def to_w(self, theirs: Array) -> tuple[Array, Array]:
        """Return the oracle's w, and its derivative."""

    def oracles_results(self, dy: Array, *inputs: Array) -> list[Array]:
        r, theirs, k, v, a, b = inputs
        w, slope = self.to_w(theirs)
        zero, positions = np.zeros((1, 1, HEAD_SIZE, HEAD_SIZE), v.dtype), np.arange(v.shape[1])
        y, states = wkv_forward(r, w, k, v, a, b, zero, positions[None])
        dr, dw, *others, _ = wkv_backward(dy, zero, states, r, w, k, v, a, b, positions[None])
        return [y, dr, dw * slope, *others]


class WindWkv(Wkv):
    """Its chunked kernel, which is its fastest."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._library = import_module("wind_rwkv.rwkv7")
        self._library.load_chunked_cuda(HEAD_SIZE)

    def from_w(self, w: Tensor) -> Tensor:
        return w

    def to_w(self, theirs: Array) -> tuple[Array, Array]:
        return theirs, np.ones_like(theirs)

    def forward(self, x: dict[str, Tensor]) -> Tensor:
        return self._library.attn_chunked_cuda(**x)[0]


class FlaWkv(Wkv):
    """The Triton kernels. They take the logarithm of the decay, whose bound allows long chunks."""

    chunk = 64

    def from_w(self, w: Tensor) -> Tensor:
        return -w.exp()

    def to_w(self, theirs: Array) -> tuple[Array, Array]:
        return np.log(-theirs), 1 / theirs

    def forward(self, x: dict[str, Tensor]) -> Tensor:
        kernel = import_module("fla.ops.rwkv7").chunk_rwkv7
        return kernel(**x, chunk_size=self.chunk, lower_bound=-0.61, disable_recompute=True)[0]


class TileLangWkv(FlaWkv):
    """The TileLang kernels, which leave chunks of 64, or few heads, to the Triton ones."""

    chunk = 32

    def forward(self, x: dict[str, Tensor]) -> Tensor:
        y = super().forward(x)
        if y.grad_fn.name().startswith("ChunkDPLR"):
            raise SlowPathError("It fell back to its Triton kernels.")
        return y


class RwkvLmWkv(Wkv):
    """The kernel takes the decay's low-rank projection, before its sigmoid."""

    def from_w(self, w: Tensor) -> Tensor:
        return (w - LARGEST_W).exp().logit(eps=1e-3)

    def to_w(self, theirs: Array) -> tuple[Array, Array]:
        return LARGEST_W - np.logaddexp(0, -theirs), 1 / (1 + np.exp(theirs))

    def forward(self, x: dict[str, Tensor]) -> Tensor:
        return checkout.model_module().RWKV7_CLAMPW_CUDA_OP.apply(*x.values())
