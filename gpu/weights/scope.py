"""How a layer finds its weights and their gradients, be they trainable, frozen or quantised."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gradgate.gpu.cache import Cache
from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.carried_state import CarriedState
from gradgate.gpu.ops.matmul import matmul
from gradgate.gpu.ops.thin_matmul import MOST_ROWS
from gradgate.gpu.tensor import Tensor
from gradgate.gpu.weights.frozen import FrozenStore
from gradgate.gpu.weights.trainable import TrainableStore
from gradgate.oracle.spec.config import ModelConfig


@dataclass(frozen=True)
class Scope:
    """All that a layer needs to record its ops into the program `p`.

    With `accumulate`, gradients are added to, not overwritten. Several names stand for
    neighbouring parameters, joined along their first axis. `carried` has what passes between
    segments, by the name of a norm or a state. With `fp8`, the large matmuls take FP8 factors.
    With `dropout_keys`, one for each token, the adapter drops some of its inputs. With a
    `cache`, the rows belong to a decoder, and no backward follows.
    """

    p: Program
    config: ModelConfig
    store: TrainableStore
    frozen: FrozenStore
    positions: Tensor
    training: bool = False
    accumulate: bool = False
    carried: Mapping[str, CarriedState] = field(default_factory=dict)
    fp8: bool = False
    dropout_keys: Tensor | None = None
    cache: Cache | None = None

    @property
    def is_thin(self) -> bool:
        """Whether it is a decoder's step on so few rows that its cost is reading the weights."""
        return bool(self.cache) and self.positions.size <= MOST_ROWS

    def matrix(self, *names: str) -> Tensor:
        """A matrix as `real`. A quantised one is decoded anew each time, so no copy lasts long."""
        return self._trainable(self.store.real, names) or self.frozen.joined(self.p, names)

    def vector(self, *names: str) -> Tensor:
        """A vector parameter in float32."""
        return self._trainable(self.store.vectors, names) or self.frozen.joined(self.p, names)

    def grad(self, *names: str) -> Tensor | None:
        """The parameters' gradient, or None if they are frozen."""
        return self._trainable(self.store.grad, names)

    def weight_grad(self, names: Sequence[str], dy: Tensor, x: Tensor) -> None:
        """Write the matrices' gradient dyᵀ x, unless they are frozen."""
        if grad := self.grad(*names):
            grad = grad.reshape(*x.shape[:-2], -1, grad.shape[-1])
            matmul(self.p, dy, x, transpose_a=True, add=grad if self.accumulate else None, out=grad)

    def _trainable(self, flat: Tensor, names: Sequence[str]) -> Tensor | None:
        return self.store.layout.joined(flat, names) if names[0] in self.store.table else None


class Vectors:
    """Contiguous per-channel parameters, as the rows of one matrix."""

    def __init__(self, scope: Scope, names: Sequence[str]) -> None:
        self._scope, self._names = scope, names
        self.values = scope.vector(*names).reshape(len(names), -1)

    @property
    def grad(self) -> Tensor | None:
        grad = self._scope.grad(*self._names)
        return grad and grad.reshape(*self.values.shape)
