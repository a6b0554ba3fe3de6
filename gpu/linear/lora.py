"""LoRA for the linears of one projection: y gains (x Aᵀ) (scale · B)ᵀ."""

from collections.abc import Sequence

from gradgate.gpu.ops.hopper_matmul import LoraTerm
from gradgate.gpu.ops.lora import lora_backward, suits
from gradgate.gpu.ops.matmul import matmul
from gradgate.gpu.ops.pad import crop, pad
from gradgate.gpu.tensor import FLOAT32, Tensor
from gradgate.gpu.weights.scope import Scope
from gradgate.oracle.spec.layers import Linear
from gradgate.oracle.spec.lora import Lora, adapter_names


class Adapter:
    """Several linears' adapters as one: the As are stacked, and the Bs form a block diagonal.

    Each pass returns two factors, whose matmul the projection adds to that of its own matrix.
    """

    def __init__(self, scope: Scope, linears: Sequence[Linear], lora: Lora) -> None:
        self._scope, self._lora = scope, lora
        self._heights = [linear.outputs for linear in linears]
        self._a: list[str] = []
        self._tops: dict[str, int] = {}  # each B's first row in the block diagonal
        for index, linear in enumerate(linears):
            if linear.target in lora.targets:
                a, b = adapter_names(linear.module)
                self._a.append(a)
                self._tops[b] = sum(self._heights[:index])
        self.rank = lora.rank * len(self._tops)
        self._kept: tuple[Tensor, Tensor] | None = None

    @classmethod
    def of(cls, scope: Scope, linears: Sequence[Linear]) -> "Adapter | None":
        """The adapter of these linears, or None if the model adapts none of them."""
        lora = scope.config.lora
        adapts = lora and any(linear.target in lora.targets for linear in linears)
        return cls(scope, linears, lora) if lora and adapts else None

    def forward(self, x: Tensor) -> LoraTerm:
        """-> x Aᵀ and scale · B. They are small, so they are kept even in a recomputed layer."""
        s = self._scope
        if self._kept is None:
            self._kept = matmul(s.p, x, s.matrix(*self._a), transpose_b=True), self._diagonal()
        return LoraTerm(*self._kept)

    def backward(self, dy: Tensor) -> LoraTerm:
        """Writes B's gradient -> the gradient of x Aᵀ, and A."""
        assert self._kept
        s, lora, (xa, diagonal) = self._scope, self._lora, self._kept
        if len(self._tops) == len(self._heights) and suits(self._heights, lora.rank):
            b, db = s.matrix(*self._tops), s.store.layout.joined(s.store.grad, [*self._tops])
            self._dxa = lora_backward(s.p, dy, xa, b, self._heights, lora.scale, db, s.accumulate)
        else:
            self._dxa = self._unfused_backward(dy, xa, diagonal)
        return LoraTerm(self._dxa, s.matrix(*self._a))

    def a_grad(self, x: Tensor) -> None:
        """Write A's gradient, after `backward`."""
        self._scope.weight_grad(self._a, self._dxa, x)

    def _unfused_backward(self, dy: Tensor, xa: Tensor, b: Tensor) -> Tensor:
        """The backward for any rank and targets, in two passes over dy."""
        s, rank, scale = self._scope, self._lora.rank, self._lora.scale
        dxa = matmul(s.p, dy, b)
        db = matmul(s.p, dy, xa, transpose_a=True, out=s.p.empty(*b.shape, dtype=FLOAT32))
        for i, (name, top) in enumerate(self._tops.items()):
            crop(s.p, db, s.store.view(s.store.grad, name), top, rank * i, scale, s.accumulate)
        return dxa

    def _diagonal(self) -> Tensor:
        s, rank, scale = self._scope, self._lora.rank, self._lora.scale
        b = s.p.empty(sum(self._heights), self.rank)
        # Each B also zeroes the rows up to the next, and the first those before it.
        edges = [0, *list(self._tops.values())[1:], b.shape[0]]
        for i, (name, top) in enumerate(self._tops.items()):
            pad(s.p, s.matrix(name), b[edges[i] : edges[i + 1]], top - edges[i], rank * i, scale)
        return b
