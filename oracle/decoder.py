"""Generation on the `cpu` back end."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from gradgate.oracle.blocks.context import Cache, Context
from gradgate.oracle.blocks.modules import Modules
from gradgate.oracle.model import final_norm, layers_forward, logits_of
from gradgate.oracle.ops.cross_entropy import cross_entropy_forward
from gradgate.oracle.ops.next_token import next_token
from gradgate.oracle.spec.arrays import Array, Weights
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.decoder import Decoder, Piece, Row
from gradgate.oracle.spec.sampling import NOT_FINITE, STOPPED


class OracleDecoder(Decoder):
    """Only the new tokens pass through the model."""

    def __init__(self, config: ModelConfig, weights: Weights, slots: int) -> None:
        super().__init__(config, slots)
        self._weights = weights
        self._caches: list[Cache] = [{} for _ in range(slots)]
        self._counts: dict[int, Array] = {}
        self._logits: list[Array] = []

    def logits(self) -> Array:
        return np.stack(self._logits)

    @np.errstate(all="ignore")
    def _compute(self, pieces: Sequence[Piece]) -> None:
        m = Modules(self.config, self._weights)
        for slot, start, ids, length in pieces:
            positions = start + np.arange(len(ids))[None]
            context = Context(positions, cache=self._caches[slot], length=length)
            layers_forward(np.array([ids]), m, context)

    def _sample(
        self, rows: Sequence[Row], meanwhile: Callable[[], None]
    ) -> Iterable[tuple[list[int], list[float]]]:
        meanwhile()
        m, self._logits = Modules(self.config, self._weights), []
        return [self._draw(row, m) for row in rows]

    @np.errstate(all="ignore")
    def _draw(self, row: Row, m: Modules) -> tuple[list[int], list[float]]:
        how, token, state, ids, logprobs = self._sampling, row.token, row.state, [], []
        counts = self._counts[row.slot] if how.penalizes else None
        for step in range(row.left):
            at = row.position + step
            context = Context(np.array([[at]]), cache=self._caches[row.slot], length=at + 1)
            logits = logits_of(final_norm(layers_forward(np.array([[token]]), m, context), m), m)
            token = next_token(logits[0, 0], counts, row.key, row.drawn + step, how)
            ids.append(token)
            logprobs.append(-cross_entropy_forward(logits[0], np.array([token])).item())
            if counts is not None:
                counts[token] += 2
            state = 0 if how.stops is None else how.stops[state, token]
            if token == NOT_FINITE or state == STOPPED:
                break
        self._logits.append(logits[0, 0])
        return ids, logprobs

    def _forget(self, slot: int) -> None:
        self._caches[slot] = {}

    def _copy(self, source: int, target: int) -> None:
        self._caches[target] = dict(self._caches[source])  # no entry is changed in place

    def _set_counts(self, slot: int, counts: Array) -> None:
        self._counts[slot] = counts
