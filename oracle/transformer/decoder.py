"""Generating: only the new tokens pass through the model, and attend to the kept ones."""

from collections.abc import Sequence

import numpy as np

from gradgate.oracle.ops.rope import rope_tables
from gradgate.oracle.spec.arrays import Array, Weights
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.errors import GradgateError, check_size
from gradgate.oracle.spec.transformer import TransformerConfig
from gradgate.oracle.token_rows import with_token_rows
from gradgate.oracle.transformer.layer import layer_forward
from gradgate.oracle.transformer.modules import Modules
from gradgate.oracle.transformer.self_attention import Past, Places


class OracleDecoder:
    """One growing row. A feed that is refused changes nothing."""

    def __init__(self, weights: Weights, config: TransformerConfig, capacity: int) -> None:
        check_size("A decoder's capacity", capacity, least=1)
        self._modules = Modules(config, with_token_rows(weights, config))
        self._capacity = capacity
        self._length = 0
        self._pasts: Sequence[Past | None] = [None] * config.layers

    def feed(self, ids: Sequence[int]) -> Array:
        m, start, end = self._modules, self._length, self._length + len(ids)
        if end == start:
            raise GradgateError("A decoder must be fed at least one token.")
        if end > self._capacity:
            raise GradgateError(
                f"{end} tokens do not fit a decoder with room for {self._capacity}; "
                "make one with a larger capacity."
            )
        input_ids = Batch.of(m.config.vocab_size, [ids]).input_ids
        positions = np.arange(start, end)
        cos, sin = rope_tables(positions, m.config.rope, m.config.head_size)
        places = Places(cos, sin, visible=np.arange(end) <= positions[:, None])

        x, pasts = m.embed(input_ids), []
        for layer, past in zip(m.layers, self._pasts, strict=True):
            x, saved = layer_forward(x, places, layer, past)
            pasts.append((saved.attention.k, saved.attention.v))
        self._length, self._pasts = end, pasts
        return m.head(m.norm("model.norm", x[0, -1]))
