"""Generation with a key/value cache on the device."""

from collections.abc import Callable
from functools import partial

import numpy as np

from gradgate.gpu.blocks import BLOCKS
from gradgate.gpu.blocks.base import Shared
from gradgate.gpu.blocks.head import Head, finished_logits
from gradgate.gpu.graph.placement import REST_CALLS
from gradgate.gpu.graph.programs import Inspector, Programs, Recorded
from gradgate.gpu.model import Model
from gradgate.gpu.ops.embedding import embedding_forward
from gradgate.gpu.tensor import INT32, Tensor
from gradgate.gpu.weights.scope import Scope
from gradgate.gpu.weights.trainable import TrainableStore
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.decoder import Decoder
from gradgate.oracle.spec.layers import DeltaNet

PROMPT_ROWS = 64
EXACT_ROWS = (PROMPT_ROWS, 8, 1)


class KernelDecoder(Decoder):
    """A decoder with two graphs: one for a single token, and one for PROMPT_ROWS of them.

    What a short piece's padding leaves in the cache is overwritten before any token sees it.
    A state would keep it, so a model that has one takes pieces of EXACT_ROWS instead.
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
        mixers = (x.mixer for layer in config.layer_specs for x in layer.sublayers)
        wanted = (
            BLOCKS[type(x)].cache(x, capacity + PROMPT_ROWS, store.real.dtype) for x in mixers
        )
        self._caches = {n: store.runtime.zeros(*x) for own in wanted for n, x in own.items()}
        self._pads = not config.mixers(DeltaNet)
        self._programs = Programs(store.runtime, REST_CALLS)

    def _append(self, ids: Array, start: int) -> Array:
        length = start + ids.size
        while ids.size:
            count = PROMPT_ROWS if self._pads else next(n for n in EXACT_ROWS if n <= ids.size)
            logits, ids = self._take(ids[:count], length - ids.size, length), ids[count:]
        return finished_logits(self._runtime.download(logits)[0], self._config)

    def _take(self, tokens: Array, start: int, length: int) -> Tensor:
        rows = PROMPT_ROWS if self._pads and tokens.size > 1 else tokens.size
        padded, positions = np.pad(tokens, (0, rows - tokens.size)), start + np.arange(rows)
        integers, key = (
            (padded, positions, np.array([tokens.size - 1])),
            (rows, self._long_ropes(length)),
        )
        record = partial(self._record, rows, length)
        return self._programs.run(key, record, integers, self._inspector).outputs["logits"]

    def _record(self, rows: int, length: int) -> Recorded:
        integers = self._runtime.zeros((2 * rows + 1,), INT32)
        ids, positions, last = integers[:rows], integers[rows:-1], integers[-1:]
        scope = self._scope_for(positions.reshape(1, rows))
        x = Model(scope, shared=Shared(self._caches, length)).forward(ids)
        logits = Head(scope).logits(embedding_forward(scope.p, last, x))
        scope.p.outputs["logits"] = logits
        return Recorded(scope.p, integers)
