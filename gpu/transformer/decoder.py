"""Generation with a key/value cache on the device."""

from collections.abc import Callable, Sequence

import numpy as np

from gradgate.gpu.graph.placement import REST_CALLS
from gradgate.gpu.graph.programs import Inspector, Programs, Recorded
from gradgate.gpu.head import Head
from gradgate.gpu.layers import Scope
from gradgate.gpu.ops.embedding import embedding_forward
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import INT32, DType, Tensor
from gradgate.gpu.transformer.model import Transformer
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.transformer import TransformerConfig

PROMPT_ROWS = 64


class KernelDecoder:
    """Two graphs: one takes a single token, and the other PROMPT_ROWS of them.

    What a short piece's padding leaves in the cache is overwritten before any token sees it.
    """

    def __init__(
        self,
        runtime: Runtime,
        config: TransformerConfig,
        real: DType,
        capacity: int,
        scope_for: Callable[[Tensor], Scope],
        inspector: Inspector | None,
    ) -> None:
        self._runtime, self._config, self._scope_for = runtime, config, scope_for
        self._capacity, self._length = capacity, 0
        width = 2 * config.kv_heads * config.head_size
        self._caches = runtime.zeros((config.layers, capacity + PROMPT_ROWS, width), real)
        self._programs, self._inspector = Programs(runtime, REST_CALLS), inspector

    def feed(self, ids: Sequence[int]) -> Array:
        tokens = Batch.of(self._config.vocab_size, [ids]).input_ids[0]
        if self._length + tokens.size > self._capacity:
            raise GradgateError(
                f"{self._length + tokens.size} tokens do not fit in a cache for {self._capacity}."
            )
        for first in range(0, tokens.size, PROMPT_ROWS):
            logits = self._take(tokens[first : first + PROMPT_ROWS])
        return self._runtime.download(logits)[0, : self._config.vocab_size].astype(np.float32)

    def _take(self, tokens: Array) -> Tensor:
        rows = 1 if tokens.size == 1 else PROMPT_ROWS
        padded, positions = np.pad(tokens, (0, rows - tokens.size)), self._length + np.arange(rows)
        self._length += tokens.size
        integers = padded, positions, np.array([tokens.size - 1])
        program = self._programs.run(rows, lambda: self._record(rows), integers, self._inspector)
        return program.outputs["logits"]

    def _record(self, rows: int) -> Recorded:
        integers = self._runtime.zeros((2 * rows + 1,), INT32)
        ids, positions, last = integers[:rows], integers[rows:-1], integers[-1:]
        scope = self._scope_for(positions.reshape(1, rows))
        x = Transformer(scope, self._config, caches=self._caches).forward(ids)
        logits = Head(scope, self._config).logits(embedding_forward(scope.p, last, x))
        scope.p.outputs["logits"] = logits
        return Recorded(scope.p, integers)
