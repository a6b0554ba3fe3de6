"""The interface of a block, and what the blocks of one pass share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradgate.gpu.linear.projection import Projection
from gradgate.gpu.tensor import DType, Tensor
from gradgate.gpu.weights.scope import Scope
from gradgate.oracle.spec.layers import Attention, Norm, Shape
from gradgate.oracle.spec.rope import Rope

# The shapes and types of what a decoder keeps, by name.
Kept = dict[str, tuple[Shape, DType]]


@dataclass
class Shared:
    # The cosines and sines, by RoPE's settings, the head size, and whether they are the queries'.
    rope_tables: dict[tuple[Rope, int, bool], Tensor] = field(default_factory=dict)
    # The `picks` of gather_heads, by their values.
    picks: dict[object, Tensor] = field(default_factory=dict)
    # Attention's qkv, and the gradient that later layers have gathered for its k and v.
    qkv: dict[Attention, Tensor] = field(default_factory=dict)
    dkv: dict[Attention, Tensor] = field(default_factory=dict)
    # The `LayerInputs` (rows,layers · P), and their gradient in the layers done so far.
    layer_inputs: Tensor | None = None
    dlayer_inputs: Tensor | None = None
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
    def __init__(self, scope: Scope, norm: Norm | None, spec: Any, shared: Shared) -> None: ...

    @staticmethod
    def neighbours(spec: Any) -> Iterable[Sequence[str]]:
        """The groups of parameters that must be contiguous. Raises if no kernel takes the spec."""
        return ()

    @staticmethod
    def states(norm: Any, spec: Any, real: DType) -> Kept:
        """What a decoder keeps for each sequence, whatever its length."""
        return {}

    @abstractmethod
    def hidden(self, x: Tensor) -> Tensor:
        """The residual stream (rows,C) -> the input of the `output` projection."""

    def recompute(self, x: Tensor) -> None:
        """Run again as much of the forward as the backward needs."""
        self.hidden(x)

    @abstractmethod
    def backward(self, dy: Tensor, dresidual: Tensor) -> Tensor:
        """The gradient of `output`'s result -> dx + dresidual."""
