"""Each optimiser's settings, and the state that it keeps.

An optimiser is a class of settings here, and a module in `oracle/optimizers` and `gpu/optimizers`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, TypeAlias

from gradgate.oracle.spec.errors import GradgateError

if TYPE_CHECKING:
    from gradgate.oracle.spec.arrays import Weights


@dataclass(frozen=True)
class AdamW:
    """AdamW's settings for one update. The defaults are RWKV-LM's."""

    moments: ClassVar[tuple[str, ...]] = ("m", "v")

    lr: float
    beta1: float = 0.9
    beta2: float = 0.99
    eps: float = 1e-18
    weight_decay: float = 0.001
    max_grad_norm: float = 1.0

    def __post_init__(self) -> None:
        for name in ("lr", "weight_decay"):
            if not 0 <= (value := getattr(self, name)) < math.inf:
                raise GradgateError(f"{name} must be finite and at least 0, not {value}.")
        for name in ("beta1", "beta2"):
            if not 0 <= (value := getattr(self, name)) < 1:
                raise GradgateError(f"{name} must be at least 0 and below 1, not {value}.")
        for name in ("eps", "max_grad_norm"):
            if not (value := getattr(self, name)) > 0:
                raise GradgateError(f"{name} must be above 0, not {value}.")


Optimizer: TypeAlias = AdamW


@dataclass(frozen=True)
class OptimizerState:
    """The number of updates so far, and each of the optimiser's moments for every parameter."""

    updates: int
    moments: Mapping[str, "Weights"]

    def updated(self, tensors: "Weights") -> "OptimizerState":
        """The same state with these tensors in every moment."""
        return OptimizerState(self.updates, {k: {**x, **tensors} for k, x in self.moments.items()})
