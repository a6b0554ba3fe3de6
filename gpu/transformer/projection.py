"""A layer's matrices that read the same input, as one product, and their adapters as two more."""

from collections.abc import Iterator
from dataclasses import replace

from gpu.layers import Linear, Scope
from gpu.ops.matmul import matmul
from gpu.ops.pad import crop, pad
from gpu.tensor import FLOAT32, Tensor
from oracle.spec.transformer import PROJECTIONS, Lora, TransformerConfig, adapter_names

JOINED = (("q", "k", "v"), ("gate", "up"))


def joined_names(config: TransformerConfig) -> Iterator[list[str]]:
    """The runs of parameters that are used as one, whether or not this model has them."""
    for prefix in config.layer_prefixes:
        for projections in JOINED:
            modules = [prefix + PROJECTIONS[name] for name in projections]
            yield [f"{module}.weight" for module in modules]
            yield [f"{module}.bias" for module in modules]
            yield [adapter_names(module)[0] for module in modules]


class Projection:
    def __init__(self, scope: Scope, config: TransformerConfig, *projections: str) -> None:
        self._base = Linear(scope, *(f"{PROJECTIONS[name]}.weight" for name in projections))
        self._adapter = None
        if config.lora and set(projections) & set(config.lora.targets):
            heights = {name: config.projection_shape(name)[0] for name in projections}
            self._adapter = Adapter(scope, config.lora, heights)

    def keep(self, x: Tensor) -> None:
        """Enough for the backward, where the output is not needed."""
        self._base.keep(x)
        if self._adapter:
            self._adapter.keep(x)

    def forward(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        return self._base.forward(x, self._adapter.forward(x, add) if self._adapter else add)

    def backward(self, dy: Tensor) -> Tensor:
        return self._base.backward(dy, self._adapter.backward(dy) if self._adapter else None)


class Adapter:
    """The As are stacked, and scale · B stand on a diagonal, beside the outputs they add to."""

    def __init__(self, scope: Scope, lora: Lora, heights: dict[str, int]) -> None:
        self._scope, self._lora = replace(scope, prefix=""), lora
        self._outputs = sum(heights.values())
        self._tops: dict[str, int] = {}  # the first row of each B
        stacked, top = [], 0
        for projection, height in heights.items():
            if projection in lora.targets:
                a, b = adapter_names(scope.prefix + PROJECTIONS[projection])
                stacked.append(a)
                self._tops[b] = top
            top += height
        self._a = Linear(self._scope, *stacked)

    def keep(self, x: Tensor) -> None:
        s, rank, scale = self._scope, self._lora.rank, self._lora.scale
        self._narrow = self._a.forward(x)
        self._b = s.p.empty(self._outputs, rank * len(self._tops))
        # Each B also zeroes the rows up to the next, and the first those before it.
        edges = [0, *list(self._tops.values())[1:], self._outputs]
        for i, (name, top) in enumerate(self._tops.items()):
            rows = self._b[edges[i] : edges[i + 1]]
            pad(s.p, s.matrix(name), rows, top - edges[i], rank * i, scale)

    def forward(self, x: Tensor, add: Tensor | None) -> Tensor:
        self.keep(x)
        return matmul(self._scope.p, self._narrow, self._b, transpose_b=True, add=add)

    def backward(self, dy: Tensor) -> Tensor:
        s, rank, scale = self._scope, self._lora.rank, self._lora.scale
        dx = self._a.backward(matmul(s.p, dy, self._b))
        db = s.p.empty(*self._b.shape, dtype=FLOAT32)
        matmul(s.p, dy, self._narrow, transpose_a=True, out=db)
        for i, (name, top) in enumerate(self._tops.items()):
            crop(s.p, db, s.store.view(s.store.grad, name), top, rank * i, scale, s.accumulate)
        return dx
