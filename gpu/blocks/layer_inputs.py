"""Per-layer embeddings. They are no mixer: they run once, and each layer reads its share."""

import math
from dataclasses import replace

from gradgate.gpu.blocks.norms import RmsNormBlock
from gradgate.gpu.linear.projection import Projection
from gradgate.gpu.ops.embedding import embedding_backward, embedding_forward
from gradgate.gpu.ops.scale import scale
from gradgate.gpu.tensor import Tensor
from gradgate.gpu.weights.scope import Scope
from gradgate.oracle.spec.layers import LayerInputs

HALF = math.sqrt(0.5)


class LayerInputsBlock:
    def __init__(self, scope: Scope, spec: LayerInputs) -> None:
        self._scope, self._table, self._P = scope, spec.embedding, spec.norm.width
        self._project = Projection(scope, spec.projection)
        # To divide the norm's input by √C is to multiply its ε by C.
        self._norm = RmsNormBlock(
            scope, replace(spec.norm, eps=spec.norm.eps * spec.projection.inputs)
        )

    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        """The first layer's input x (rows,C) -> (rows,layers · P)."""
        s, P, self._x, self._ids = self._scope, self._P, x, ids
        embedded = scale(s.p, embedding_forward(s.p, ids, s.matrix(self._table)), math.sqrt(P))
        both = self._norm.forward(self._project.forward(x).reshape(-1, P), embedded.reshape(-1, P))
        return scale(s.p, both.reshape(*embedded.shape), HALF)

    def backward(self, dy: Tensor, dresidual: Tensor) -> Tensor:
        """-> dx + dresidual."""
        s, P = self._scope, self._P
        if dtable := s.grad(self._table):
            dembedded = scale(s.p, dy, HALF * math.sqrt(P))
            embedding_backward(s.p, dembedded, self._ids, dtable, s.accumulate)
        dprojected = self._norm.backward(scale(s.p, dy, HALF).reshape(-1, P))
        return self._project.backward(dprojected.reshape(*dy.shape), self._x, add=dresidual)
