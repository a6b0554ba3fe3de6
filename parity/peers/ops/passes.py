"""Both passes of a peer's kernel, held against the oracle."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gradgate.oracle.spec.arrays import Array
from gradgate.parity.peers.checks import WrongResultError

BOUND = 0.05  # on a result's relative L2 error: it is to catch miscompiled kernels, not rounding


class Passes(ABC):
    """A kernel on fixed inputs, each (B,T,H,...). A call gives y, then the inputs' gradients."""

    inputs: dict[str, Tensor]
    dy: Tensor

    @abstractmethod
    def forward(self, x: dict[str, Tensor]) -> Tensor: ...

    @abstractmethod
    def oracles_results(self, dy: Array, *inputs: Array) -> list[Array]:
        """Compute what a call gives, from a `sample` of each tensor."""

    def __call__(self) -> list[Tensor]:
        inputs = {name: x.detach().requires_grad_() for name, x in self.inputs.items()}
        y = self.forward(inputs)
        return [y.detach(), *torch.autograd.grad(y, list(inputs.values()), self.dy)]

    def check(self, results: list[Tensor]) -> None:
        names = "y", *(f"d{name}" for name in self.inputs)
        for name, result, expected in zip(names, results, self._expected, strict=True):
            error = np.linalg.norm(self.sample(result) - expected) / np.linalg.norm(expected)
            if not (error < BOUND and result.isfinite().all()):
                raise WrongResultError(f"Its {name} is not finite, or is off by {error:.1e}.")

    def sample(self, x: Tensor) -> Array:
        """Take the last row's last key head, or the heads that share it."""
        heads = x.shape[2] // self.inputs["k"].shape[2]
        return x[-1:, :, -heads:].float().cpu().numpy()

    @cached_property
    def _expected(self) -> list[Array]:
        return self.oracles_results(*map(self.sample, (self.dy, *self.inputs.values())))
