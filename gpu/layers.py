"""The pieces that models are made of: ops bound to their parameters and gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.carried_state import NO_CARRY, CarriedState
from gradgate.gpu.ops.matmul import matmul
from gradgate.gpu.ops.norm_shift import norm_shift_backward, norm_shift_forward
from gradgate.gpu.tensor import Tensor
from gradgate.gpu.weights.frozen import FrozenStore
from gradgate.gpu.weights.trainable import Store


@dataclass(frozen=True)
class Scope:
    """What a layer records with. With `accumulate`, gradients are added to, not overwritten.

    Several names stand for neighbouring parameters, joined along their first axis.
    """

    p: Program
    store: Store
    frozen: FrozenStore
    positions: Tensor
    training: bool = False
    accumulate: bool = False
    seams: Mapping[str, CarriedState] = field(default_factory=dict)
    prefix: str = ""

    def under(self, prefix: str) -> "Scope":
        return replace(self, prefix=self.prefix + prefix)

    def matrix(self, *names: str) -> Tensor:
        """As `real`. Each call decodes a 4-bit matrix anew, so that none is kept for long."""
        return self._trainable(self.store.real, names) or self._frozen(names)

    def vector(self, *names: str) -> Tensor:
        """In float32."""
        return self._trainable(self.store.vectors, names) or self._frozen(names)

    def grad(self, *names: str) -> Tensor | None:
        """None if they are frozen."""
        return self._trainable(self.store.grad, names)

    def seam(self, name: str) -> CarriedState:
        """What the norm or the state of this name carries between segments."""
        return self.seams.get(self.prefix + name, NO_CARRY)

    def learn(self, names: Sequence[str], dy: Tensor, x: Tensor) -> None:
        """Writes the gradient dyᵀ x, unless they are frozen."""
        if grad := self.grad(*names):
            grad = grad.reshape(*x.shape[:-2], -1, grad.shape[-1])
            matmul(self.p, dy, x, transpose_a=True, add=grad if self.accumulate else None, out=grad)

    def full(self, names: Sequence[str]) -> list[str]:
        return [self.prefix + name for name in names]

    def _trainable(self, flat: Tensor, names: Sequence[str]) -> Tensor | None:
        full = self.full(names)
        return self.store.layout.joined(flat, full) if full[0] in self.store.table else None

    def _frozen(self, names: Sequence[str]) -> Tensor:
        return self.frozen.joined(self.p, self.full(names))


class Vectors:
    """RWKV's per-channel parameters, as the rows of one matrix."""

    def __init__(self, scope: Scope, names: Sequence[str]) -> None:
        self._scope, self._names = scope, names
        self.values = scope.vector(*names).reshape(len(names), -1)

    @property
    def grad(self) -> Tensor | None:
        grad = self._scope.grad(*self._names)
        return grad and grad.reshape(*self.values.shape)


class Linear:
    """x Wᵀ, or x W for a matrix stored `inputs_first`.

    Several matrices make one wide output from a single x, or a stack from a stack of inputs.
    """

    def __init__(self, scope: Scope, *names: str, inputs_first: bool = False) -> None:
        self._scope, self._names, self._inputs_first = scope, names, inputs_first

    def keep(self, x: Tensor) -> None:
        """Enough for the backward, where the output is not needed."""
        self._x = x

    def forward(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        self.keep(x)
        weight = self._stacked(self._scope.matrix(*self._names))
        return matmul(self._scope.p, x, weight, transpose_b=not self._inputs_first, add=add)

    def backward(self, dy: Tensor, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """-> dx (+ add). The weight's gradient comes second, since nothing waits for it."""
        s, weight = self._scope, self._stacked(self._scope.matrix(*self._names))
        dx = matmul(s.p, dy, weight, transpose_b=self._inputs_first, add=add, out=out)
        s.learn(self._names, *((self._x, dy) if self._inputs_first else (dy, self._x)))
        return dx

    def _stacked(self, matrix: Tensor) -> Tensor:
        return matrix.reshape(*self._x.shape[:-2], -1, matrix.shape[-1])


class Norm:
    """LayerNorm and the token shifts that follow it. Outputs are stacked, one for each shift."""

    def __init__(self, scope: Scope, name: str, mixes: Sequence[str] = ()) -> None:
        self._scope, self._seam = scope, scope.seam(name)
        self._vectors = Vectors(scope, [f"{name}.weight", f"{name}.bias", *mixes])

    def forward(self, x: Tensor) -> Tensor:
        s = self._scope
        self._x = x
        y, self._stats = norm_shift_forward(s.p, x, s.positions, self._vectors.values, self._seam)
        return y

    def backward(self, dy: Tensor, dresidual: Tensor | None = None) -> Tensor:
        s, vectors = self._scope, self._vectors
        return norm_shift_backward(
            s.p,
            dy.reshape(-1, *self._x.shape),
            dresidual,
            self._x,
            s.positions,
            vectors.values,
            self._stats,
            vectors.grad,
            s.accumulate,
            self._seam,
        )
