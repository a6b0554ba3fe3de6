"""Each optimiser's settings, and the state that it keeps.

An optimiser is a class of settings here, and a module in `oracle/optimizers` and `gpu/optimizers`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, ClassVar, Literal, TypeAlias

from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.lora import adapter_names
from gradgate.oracle.spec.parameters import trainable_table

if TYPE_CHECKING:
    from gradgate.oracle.spec.arrays import Weights


@dataclass(frozen=True)
class AdamW:
    """AdamW's settings for one update. The defaults are RWKV-LM's."""

    title: ClassVar = "AdamW"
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

    @classmethod
    def matrices(cls, config: ModelConfig) -> dict[str, list[slice]]:
        """The parameters whose updates are orthogonalised, each with the rows of its matrices."""
        return {}

    @classmethod
    def holders(cls, config: ModelConfig) -> dict[str, list[str]]:
        """The parameters that have each of the `moments`. One that is orthogonalised has no v."""
        names, matrices = list(trainable_table(config)), cls.matrices(config)
        return {"m": names, "v": [name for name in names if name not in matrices]}


@dataclass(frozen=True)
class Muon(AdamW):
    """Muon for the layers' projections and their adapters, and AdamW for all other parameters.

    The rate, the weight decay and the clipping are those of both. The constants are those of
    `torch.optim.Muon`, but for `rms`, which its "match_rms_adamw" has at 0.2.
    """

    title: ClassVar = "Muon"
    momentum: ClassVar = 0.95
    coefficients: ClassVar = 3.4445, -4.7750, 2.0315  # of Newton-Schulz's quintic
    iterations: ClassVar = 5
    least_norm: ClassVar = 1e-7  # a smaller direction is scaled as if it had this norm
    rms: ClassVar = 0.4  # of an orthogonal update at a rate of 1; AdamW's rates then suit it

    @classmethod
    def matrices(cls, config: ModelConfig) -> dict[str, list[slice]]:
        """Fused projections are taken apart, so that they train as separate ones do."""
        parts = {x.weight: x.parts for x in config.linears}
        parts |= {name: () for x in config.linears for name in adapter_names(x.module)}
        return {
            name: [slice(*rows) for rows in pairwise([0, *accumulate(parts[name] or p.shape[:1])])]
            for name, p in trainable_table(config).items()
            if name in parts
        }


Optimizer: TypeAlias = AdamW | Muon
OptimizerName = Literal["adamw", "muon"]
BY_NAME: dict[OptimizerName, type[Optimizer]] = {"adamw": AdamW, "muon": Muon}


@dataclass(frozen=True)
class OptimizerState:
    """The number of updates so far, and each of the optimiser's moments for its `holders`."""

    updates: int
    moments: Mapping[str, "Weights"]

    def updated(self, tensors: "Weights") -> "OptimizerState":
        """The same state with these tensors in every moment."""
        return OptimizerState(self.updates, {k: {**x, **tensors} for k, x in self.moments.items()})
