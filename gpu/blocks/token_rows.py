"""Token rows: an adapter's own rows of the embedding and the head, in place of the frozen ones.

Each pass first copies them into the frozen matrices, so the forward needs nothing more. If G is
the gradient that a whole matrix would have, theirs is Sᵀ G, where column k of the selector S (V,K)
is one-hot for the k-th token. Multiplying by S first means that G is never formed.
"""

from gradgate.gpu.ops.embedding import embedding_forward
from gradgate.gpu.ops.matmul import matmul
from gradgate.gpu.ops.pad import crop, pad
from gradgate.gpu.tensor import FLOAT32, Tensor
from gradgate.gpu.weights.scope import Scope
from gradgate.oracle.spec.parameters import token_rows, trained_tokens


class TokenRows:
    """Records the copying and the gradients of an adapter's token rows, if it has any."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._config = scope, scope.config
        self._rows = token_rows(scope.config)

    def put_in_place(self) -> None:
        s = self._scope
        for name, rows_name in self._rows.items():
            matrix, rows = s.matrix(name), s.matrix(rows_name)
            for k, token in enumerate(trained_tokens(self._config)):
                pad(s.p, rows[k : k + 1], matrix[token : token + 1], top=0, left=0, scale=1)

    def head_backward(self, dlogits: Tensor, x: Tensor) -> None:
        """The gradient of the head's token rows, from dlogits (rows, padded V) and x (rows,C)."""
        s = self._scope
        if selector := s.frozen.token_selector:
            self._write(self._config.head, matmul(s.p, dlogits, selector), x, s.accumulate)

    def embedding_backward(self, dy: Tensor, ids: Tensor, accumulate: bool) -> None:
        s, config = self._scope, self._config
        if selector := s.frozen.token_selector:
            self._write(config.embedding, embedding_forward(s.p, ids, selector), dy, accumulate)

    def _write(self, matrix: str, selected: Tensor, vectors: Tensor, accumulate: bool) -> None:
        """The gradient selectedᵀ vectors, less the rows of the selector's padding."""
        s, grad = self._scope, self._scope.grad(self._rows[matrix])
        assert grad
        padded = s.p.empty(selected.shape[1], vectors.shape[1], dtype=FLOAT32)
        matmul(s.p, selected, vectors, transpose_a=True, out=padded)
        crop(s.p, padded, grad, top=0, left=0, scale=1, accumulate=accumulate)
