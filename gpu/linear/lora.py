"""LoRA for the linears of one projection: y gains (x Aᵀ) (scale · B)ᵀ."""

from collections.abc import Sequence

from gradgate.gpu.ops.dropout import dropout
from gradgate.gpu.ops.hopper_matmul import NO_ADAPTER, LoraTerm
from gradgate.gpu.ops.lora import lora_backward, suits
from gradgate.gpu.ops.matmul import matmul
from gradgate.gpu.ops.pad import crop, pad
from gradgate.gpu.ops.thin_matmul import thin_matmul
from gradgate.gpu.tensor import FLOAT32, Tensor
from gradgate.gpu.weights.scope import Scope
from gradgate.oracle.spec.dropout import Dropout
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

    def forward(self, x: Tensor) -> LoraTerm:
        """-> x Aᵀ and scale · B. They are small, so they are kept even in a recomputed layer."""
        if self._kept is None:
            self._kept = self._times_a(x), self._diagonal()
        return LoraTerm(*self._kept)

    def forward_thin(self, x: Tensor) -> LoraTerm:
        """-> x Aᵀ, and the Bs one above the other as `thin_matmul` takes them."""
        s = self._scope
        return LoraTerm(thin_matmul(s.p, x, s.matrix(*self._a)), s.matrix(*self._tops))

    def backward(self, dy: Tensor, add: Tensor | None) -> tuple[LoraTerm, Tensor | None]:
        """Writes B's gradient -> a term and an addend, whose sum is its share of dx, plus `add`."""
        assert self._kept
        s, lora, (xa, diagonal) = self._scope, self._lora, self._kept
        if len(self._tops) == len(self._heights) and suits(self._heights, lora.rank):
            b, db = s.matrix(*self._tops), s.store.layout.joined(s.store.grad, [*self._tops])
            self._dxa = lora_backward(s.p, dy, xa, b, self._heights, lora.scale, db, s.accumulate)
        else:
            self._dxa = self._unfused_backward(dy, xa, diagonal)
        return self._through_a(add)

    def a_grad(self, x: Tensor) -> None:
        """Write A's gradient, after `backward`."""
        self._scope.weight_grad(self._a, self._dxa, x)

    def _times_a(self, x: Tensor) -> Tensor:
        return matmul(self._scope.p, x, self._scope.matrix(*self._a), transpose_b=True)

    def _through_a(self, add: Tensor | None) -> tuple[LoraTerm, Tensor | None]:
        return LoraTerm(self._dxa, self._scope.matrix(*self._a)), add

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


class DropoutAdapter(Adapter):
    """An adapter with dropout. Each linear has its own mask, so the As are taken one at a time.

    No mask and no dropped input is kept: the backward makes them again from the keys.
    """

    def __init__(self, scope: Scope, linears: Sequence[Linear], lora: Lora, keys: Tensor) -> None:
        super().__init__(scope, linears, lora)
        masks = (Dropout.of(lora.dropout, x.module) for x in linears if x.target in lora.targets)
        self._keys, self._masks = keys, list(masks)

    def a_grad(self, x: Tensor) -> None:
        s = self._scope
        for i, name in enumerate(self._a):
            stacked = s.p.empty(self.rank, x.shape[1], dtype=FLOAT32)
            matmul(s.p, self._dxa, self._dropped(i, x), transpose_a=True, out=stacked)
            grad = s.store.view(s.store.grad, name)
            crop(s.p, stacked, grad, self._lora.rank * i, 0, 1, s.accumulate)

    def _times_a(self, x: Tensor) -> Tensor:
        xa = None
        for i in range(len(self._a)):
            xa = matmul(self._scope.p, self._dropped(i, x), self._only(i), transpose_b=True, add=xa)
        assert xa
        return xa

    def _through_a(self, add: Tensor | None) -> tuple[LoraTerm, Tensor | None]:
        for i in range(len(self._a)):
            add = self._dropped(i, matmul(self._scope.p, self._dxa, self._only(i)), add)
        return NO_ADAPTER, add

    def _dropped(self, i: int, x: Tensor, add: Tensor | None = None) -> Tensor:
        return dropout(self._scope.p, x, self._keys, *self._masks[i], add)

    def _only(self, i: int) -> Tensor:
        """The stacked As, with zeros in place of all but this one."""
        s, a = self._scope, self._scope.matrix(self._a[i])
        if len(self._a) == 1:
            return a
        pad(s.p, a, stacked := s.p.empty(self.rank, a.shape[1]), self._lora.rank * i, 0, 1)
        return stacked


def adapter_of(scope: Scope, linears: Sequence[Linear]) -> Adapter | None:
    """The adapter of these linears, or None if the model adapts none of them."""
    lora, keys = scope.config.lora, scope.dropout_keys
    if not lora or all(linear.target not in lora.targets for linear in linears):
        return None
    return DropoutAdapter(scope, linears, lora, keys) if keys else Adapter(scope, linears, lora)
