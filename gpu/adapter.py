"""The adapters of matrices that are used as one."""

from collections.abc import Iterator
from dataclasses import replace

from gradgate.gpu.layers import Scope
from gradgate.gpu.ops.hopper_matmul import Factors
from gradgate.gpu.ops.lora import lora_backward, suits
from gradgate.gpu.ops.matmul import matmul
from gradgate.gpu.ops.pad import crop, pad
from gradgate.gpu.tensor import FLOAT32, Tensor
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.lora import adapter_names


def joined_names(config: ModelConfig, *projections: str) -> Iterator[list[str]]:
    """In each layer, the runs that make them one, whether or not this model has all of those."""
    for prefix in config.layer_prefixes:
        modules = [prefix + config.projections[name] for name in projections]
        yield [f"{module}.weight" for module in modules]
        yield [f"{module}.bias" for module in modules]
        yield from map(list, zip(*map(adapter_names, modules), strict=True))


class Adapter:
    """The As are stacked, and scale · B stand on a diagonal, beside the outputs they add to.

    Each pass gives the two factors of what is to be added to the frozen product.
    """

    def __init__(self, scope: Scope, config: ModelConfig, *projections: str) -> None:
        lora = config.lora
        assert lora
        heights = {name: config.projection_shape(name)[0] for name in projections}
        self._scope, self._lora = replace(scope, prefix=""), lora
        self._heights, self._outputs = list(heights.values()), sum(heights.values())
        self._a: list[str] = []
        self._tops: dict[str, int] = {}  # the first row of each B
        top = 0
        for projection, height in heights.items():
            if projection in lora.targets:
                a, b = adapter_names(scope.prefix + config.projections[projection])
                self._a.append(a)
                self._tops[b] = top
            top += height
        self.rank = lora.rank * len(self._tops)
        self._kept: tuple[Tensor, Tensor] | None = None

    @classmethod
    def of(cls, scope: Scope, config: ModelConfig, *projections: str) -> "Adapter | None":
        """None if the model adapts none of them."""
        adapts = config.lora and set(projections) & set(config.lora.targets)
        return cls(scope, config, *projections) if adapts else None

    def forward(self, x: Tensor) -> Factors:
        """They are small, so they are kept even where the layer is computed again."""
        s = self._scope
        if self._kept is None:
            self._kept = matmul(s.p, x, s.matrix(*self._a), transpose_b=True), self._diagonal()
        return Factors(*self._kept)

    def backward(self, dy: Tensor) -> Factors:
        """Also writes the Bs' gradients."""
        assert self._kept
        s, lora, (narrow, diagonal) = self._scope, self._lora, self._kept
        if len(self._tops) == len(self._heights) and suits(self._heights, lora.rank):
            b, db = s.matrix(*self._tops), s.store.layout.joined(s.store.grad, [*self._tops])
            self._dnarrow = lora_backward(
                s.p, dy, narrow, b, self._heights, lora.scale, db, s.accumulate
            )
        else:
            self._dnarrow = self._by_plain_products(dy, narrow, diagonal)
        return Factors(self._dnarrow, s.matrix(*self._a))

    def learn(self, x: Tensor) -> None:
        """Writes the As' gradients."""
        self._scope.learn(self._a, self._dnarrow, x)

    def _by_plain_products(self, dy: Tensor, narrow: Tensor, b: Tensor) -> Tensor:
        """For any rank and targets, in two passes over dy."""
        s, rank, scale = self._scope, self._lora.rank, self._lora.scale
        dnarrow = matmul(s.p, dy, b)
        db = matmul(s.p, dy, narrow, transpose_a=True, out=s.p.empty(*b.shape, dtype=FLOAT32))
        for i, (name, top) in enumerate(self._tops.items()):
            crop(s.p, db, s.store.view(s.store.grad, name), top, rank * i, scale, s.accumulate)
        return dnarrow

    def _diagonal(self) -> Tensor:
        s, rank, scale = self._scope, self._lora.rank, self._lora.scale
        b = s.p.empty(self._outputs, self.rank)
        # Each B also zeroes the rows up to the next, and the first those before it.
        edges = [0, *list(self._tops.values())[1:], self._outputs]
        for i, (name, top) in enumerate(self._tops.items()):
            pad(s.p, s.matrix(name), b[edges[i] : edges[i + 1]], top - edges[i], rank * i, scale)
        return b
