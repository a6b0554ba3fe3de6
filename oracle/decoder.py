"""Generation on the `cpu` back end."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from gradgate.oracle.blocks.context import Cache, Context
from gradgate.oracle.blocks.modules import Modules
from gradgate.oracle.model import final_norm, layers_forward, logits_of
from gradgate.oracle.ops.cross_entropy import cross_entropy_forward
from gradgate.oracle.ops.next_token import next_token
from gradgate.oracle.spec.arrays import Array, Weights
from gradgate.oracle.spec.config import ModelConfig
from gradgate.oracle.spec.decoder import Decoder, Piece, Row
from gradgate.oracle.spec.errors import OutOfMemoryError

PASS_TOKENS = 256  # the most of a prompt in one pass, which bounds the activations
SHORT_ROW = 1024  # BLAS multiplies a vector by a tall matrix of such rows faster column by column


def decoding_modules(config: ModelConfig, weights: Weights) -> Modules:
    """The weights, with column-major copies of the tall matrices if that is faster."""
    m = Modules(config, weights)
    if config.width <= SHORT_ROW:
        tall = (x.weight for x in config.linears if x.outputs > x.inputs)
        for name in (config.head, *tall):
            m.weights[name] = np.asfortranarray(m.weights[name])
    return m


class OracleDecoder(Decoder):
    """Only the new tokens pass through the model, and a step's rows pass together.

    Each call of `sample` is one step. `modules` gives the weights as they are by now.
    """

    def __init__(self, modules: Callable[[], Modules], slots: int) -> None:
        super().__init__(modules().config, slots)
        self._modules = modules
        self._caches: list[Cache] = [{} for _ in range(slots)]
        self._counts: dict[int, Array] = {}
        self._logits = np.empty((0, self.config.vocab_size))

    def logits(self) -> Array:
        return self._logits

    def _compute(self, pieces: Sequence[Piece]) -> None:
        with self._extending([piece.slot for piece in pieces]) as caches:
            for cache, (_, start, ids, length) in zip(caches, pieces, strict=True):
                for done in range(0, len(ids), PASS_TOKENS):
                    part = np.array([ids[done : done + PASS_TOKENS]])
                    positions = start + done + np.arange(part.size)[None]
                    context = Context(positions, caches=[cache], length=length)
                    layers_forward(part, self._modules(), context)

    def _sample(
        self, rows: Sequence[Row], meanwhile: Callable[[], None]
    ) -> Iterable[tuple[list[int], list[float]]]:
        meanwhile()
        if not rows:
            return []
        m, ids = self._modules(), np.array([[row.token] for row in rows])
        with self._extending([row.slot for row in rows]) as caches:
            context = Context(np.array([[row.position] for row in rows]), caches=caches)
            self._logits = logits_of(final_norm(layers_forward(ids, m, context)[:, 0], m), m)
            return list(map(self._draw, rows, self._logits))

    def _draw(self, row: Row, logits: Array) -> tuple[list[int], list[float]]:
        counts = self._counts[row.slot] if self._sampling.penalizes else None
        token = next_token(logits, counts, row.key, row.drawn, self._sampling)
        if counts is not None:
            counts[token] += 2
        return [token], [-cross_entropy_forward(logits, np.array(token)).item()]

    @contextmanager
    def _extending(self, slots: Sequence[int]) -> Iterator[list[Cache]]:
        """Give copies of these slots' caches, which take their places if the block succeeds."""
        caches = [dict(self._caches[slot]) for slot in slots]
        try:
            with np.errstate(all="ignore"):  # sampling says so if anything overflowed
                yield caches
        except MemoryError:
            raise OutOfMemoryError("The sequences do not fit in this machine's memory.") from None
        for slot, cache in zip(slots, caches, strict=True):
            self._caches[slot] = cache

    def _forget(self, slot: int) -> None:
        self._caches[slot] = {}

    def _copy(self, source: int, target: int) -> None:
        self._caches[target] = self._caches[source]

    def _set_counts(self, slot: int, counts: Array) -> None:
        self._counts[slot] = counts
