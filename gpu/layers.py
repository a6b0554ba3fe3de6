"""The pieces that models are made of: ops bound to their parameters and gradients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpu.ops.matmul import matmul
from gpu.ops.norm_shift import norm_shift_backward, norm_shift_forward
from gpu.parameters import ParameterStore
from gpu.program import Program
from gpu.tensor import Tensor


@dataclass(frozen=True)
class Scope:
    """What a layer records with. With `accumulate`, gradients are added to, not overwritten."""

    p: Program
    store: ParameterStore
    positions: Tensor
    width: int
    training: bool
    accumulate: bool
    prefix: str = ""

    def under(self, prefix: str) -> "Scope":
        return replace(self, prefix=self.prefix + prefix)

    def view(self, flat: Tensor, names: Sequence[str]) -> Tensor:
        """A parameter in its own shape, or several neighbours as the rows of one (_,C) matrix."""
        if len(names) == 1 and names[0] != "head.weight":
            return self.store.view(flat, self.prefix + names[0])
        return self.store.joined(flat, [self.prefix + name for name in names], self.width)


class Vectors:
    """Per-channel parameters, as the rows of one matrix. Kernels read their float32 masters."""

    def __init__(self, scope: Scope, names: Sequence[str]) -> None:
        self._scope, self._names = scope, names
        self.values = scope.view(scope.store.master, names)

    @property
    def grad(self) -> Tensor:
        return self._scope.view(self._scope.store.grad, self._names)


class Linear:
    """x Wᵀ, or x W for a matrix stored `inputs_first`.

    Several matrices make one wide output from a single x, or a stack from a stack of inputs.
    """

    def __init__(self, scope: Scope, *names: str, inputs_first: bool = False) -> None:
        self._scope, self._names, self._inputs_first = scope, names, inputs_first

    def forward(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        self._x = x
        weight = self._matrix(self._scope.store.real)
        return matmul(self._scope.p, x, weight, transpose_b=not self._inputs_first, add=add)

    def backward(self, dy: Tensor, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """-> dx (+ add). The weight's gradient comes second, since nothing waits for it."""
        p, store = self._scope.p, self._scope.store
        weight, grad = self._matrix(store.real), self._matrix(store.grad)
        dx = matmul(p, dy, weight, transpose_b=self._inputs_first, add=add, out=out)
        a, b = (self._x, dy) if self._inputs_first else (dy, self._x)
        matmul(p, a, b, transpose_a=True, add=grad if self._scope.accumulate else None, out=grad)
        return dx

    def _matrix(self, flat: Tensor) -> Tensor:
        matrix = self._scope.view(flat, self._names)
        return matrix.reshape(*self._x.shape[:-2], -1, matrix.shape[-1])


class Norm:
    """LayerNorm and the token shifts that follow it. Outputs are stacked, one for each shift."""

    def __init__(self, scope: Scope, name: str, mixes: Sequence[str] = ()) -> None:
        self._scope = scope
        self._vectors = Vectors(scope, [f"{name}.weight", f"{name}.bias", *mixes])

    def forward(self, x: Tensor) -> Tensor:
        s = self._scope
        self._x = x
        y, self._stats = norm_shift_forward(s.p, x, s.positions, self._vectors.values)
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
        )
