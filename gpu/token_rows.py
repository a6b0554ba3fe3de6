"""Token rows: an adapter's own rows of the embedding and the head, in place of the frozen ones.

Each pass first copies them into the frozen matrices, so the forward needs nothing more. If G is
the gradient that a whole matrix would have, theirs is Sᵀ G, where column k of the selector S (V,K)
is one-hot for the k-th token. Multiplying by S first means that G is never formed.
"""

from dataclasses import replace

from gradgate.gpu.layers import Scope
from gradgate.gpu.ops.embedding import embedding_forward
from gradgate.gpu.ops.matmul import matmul
from gradgate.gpu.ops.pad import crop, pad
from gradgate.gpu.tensor import FLOAT32, Tensor
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.parameters import token_rows, trained_tokens


class TokenRows:
    """Without such rows, it records nothing."""

    def __init__(self, scope: Scope, config: ModelConfig) -> None:
        self._scope, self._config = replace(scope, prefix=""), config
        self._rows = token_rows(config)

    def put_in_place(self) -> None:
        s = self._scope
        for name, rows_name in self._rows.items():
            matrix, rows = s.matrix(name), s.matrix(rows_name)
            for k, token in enumerate(trained_tokens(self._config)):
                pad(s.p, rows[k : k + 1], matrix[token : token + 1], top=0, left=0, scale=1)

    def head_backward(self, dlogits: Tensor, x: Tensor) -> None:
        """dlogits (rows, V and its padding), and the head's input x (rows,C)."""
        s = self._scope
        if selector := s.frozen.token_selector:
            self._write(self._config.head, matmul(s.p, dlogits, selector), x, s.accumulate)

    def embedding_backward(self, dy: Tensor, ids: Tensor) -> None:
        """If the head is tied, it has already written its part."""
        s, config = self._scope, self._config
        if selector := s.frozen.token_selector:
            accumulate = s.accumulate or config.head == config.embedding
            self._write(config.embedding, embedding_forward(s.p, ids, selector), dy, accumulate)

    def _write(self, matrix: str, selected: Tensor, vectors: Tensor, accumulate: bool) -> None:
        """The gradient selectedᵀ vectors, less the rows of the selector's padding."""
        s, grad = self._scope, self._scope.grad(self._rows[matrix])
        assert grad
        padded = s.p.empty(selected.shape[1], vectors.shape[1], dtype=FLOAT32)
        matmul(s.p, selected, vectors, transpose_a=True, out=padded)
        crop(s.p, padded, grad, top=0, left=0, scale=1, accumulate=accumulate)
