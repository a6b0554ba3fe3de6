"""Generation with a key/value cache on the device."""

from collections.abc import Callable

import numpy as np

from gradgate.gpu.blocks.head import Head
from gradgate.gpu.graph.placement import REST_CALLS
from gradgate.gpu.graph.programs import Inspector, Programs, Recorded
from gradgate.gpu.model import Model
from gradgate.gpu.ops.embedding import embedding_forward
from gradgate.gpu.tensor import INT32, Tensor
from gradgate.gpu.weights.scope import Scope
from gradgate.gpu.weights.trainable import TrainableStore
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.engine import Decoder
from gradgate.oracle.spec.layers import Attention

PROMPT_ROWS = 64


class KernelDecoder(Decoder):
    """A decoder with two graphs: one for a single token, and one for PROMPT_ROWS of them.

    What a short piece's padding leaves in the cache is overwritten before any token sees it.
    """

    def __init__(
        self,
        scope_for: Callable[[Tensor], Scope],
        store: TrainableStore,
        config: ModelConfig,
        capacity: int,
        inspector: Inspector | None,
    ) -> None:
        super().__init__(config, capacity)
        self._runtime, self._scope_for, self._inspector = store.runtime, scope_for, inspector
        self._caches = {
            x: store.runtime.zeros((capacity + PROMPT_ROWS, 2 * x.k.outputs), store.real.dtype)
            for x in config.mixers(Attention)
        }
        self._programs = Programs(store.runtime, REST_CALLS)

    def _append(self, ids: Array, start: int) -> Array:
        for first in range(0, ids.size, PROMPT_ROWS):
            logits = self._take(ids[first : first + PROMPT_ROWS], start + first)
        return self._runtime.download(logits)[0, : self._config.vocab_size].astype(np.float32)

    def _take(self, tokens: Array, start: int) -> Tensor:
        rows = 1 if tokens.size == 1 else PROMPT_ROWS
        padded, positions = np.pad(tokens, (0, rows - tokens.size)), start + np.arange(rows)
        integers = padded, positions, np.array([tokens.size - 1])
        program = self._programs.run(rows, lambda: self._record(rows), integers, self._inspector)
        return program.outputs["logits"]

    def _record(self, rows: int) -> Recorded:
        integers = self._runtime.zeros((2 * rows + 1,), INT32)
        ids, positions, last = integers[:rows], integers[rows:-1], integers[-1:]
        scope = self._scope_for(positions.reshape(1, rows))
        x = Model(scope, caches=self._caches).forward(ids)
        logits = Head(scope).logits(embedding_forward(scope.p, last, x))
        scope.p.outputs["logits"] = logits
        return Recorded(scope.p, integers)
