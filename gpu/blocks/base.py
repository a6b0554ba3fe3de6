"""The interface of a block, and what the blocks of one pass share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradgate.gpu.linear.projection import Projection
from gradgate.gpu.tensor import Tensor
from gradgate.gpu.weights.scope import Scope
from gradgate.oracle.spec.layers import Attention, Norm
from gradgate.oracle.spec.rope import Rope


@dataclass
class Shared:
    # When generating: each attention layer's keys and values (capacity,2GN).
    caches: Mapping[Attention, Tensor] = field(default_factory=dict)
    # The cosines and sines, by RoPE's settings and the head size.
    rope_tables: dict[tuple[Rope, int], Tensor] = field(default_factory=dict)
    # The first time-mix's value, and the gradient that the later ones have gathered for it.
    v_first: Tensor | None = None
    dv_first: Tensor | None = None


class Block(ABC):
    """A mixer with its norm: output(hidden(x)). Each pass keeps what the backward needs.

    Keeping costs nothing, since a temporary's memory is reused after the last op that touches it.
    """

    output: Projection
    keeps_input = False  # in a recomputed layer, so that the block before it need not run first

    @abstractmethod
    def __init__(self, scope: Scope, norm: Norm, spec: Any, shared: Shared) -> None: ...

    @staticmethod
    def neighbours(spec: Any) -> Iterable[Sequence[str]]:
        """The groups of parameters that must be contiguous. Raises if no kernel takes the spec."""
        return ()

    @abstractmethod
    def hidden(self, x: Tensor) -> Tensor:
        """The residual stream (rows,C) -> the input of the `output` projection."""

    def recompute(self, x: Tensor) -> None:
        """Run again as much of the forward as the backward needs."""
        self.hidden(x)

    @abstractmethod
    def backward(self, dy: Tensor, dresidual: Tensor) -> Tensor:
        """The gradient of `output`'s result -> dx + dresidual."""
