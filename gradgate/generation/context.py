"""What a model sees while it generates: a window of the latest tokens."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.decoder import Decoder
from gradgate.oracle.spec.engine import Engine

_SHORTEST_ROW = 32
_SMALLEST_CACHE = 2048


class Context(Protocol):
    """A model that sees at most the last `window` tokens."""

    window: int

    def logits_after(self, ids: list[int]) -> Array:
        """The logits (V,) of the token that follows."""


@dataclass
class Recomputed:
    """A context without a cache: each token costs a fresh pass over the window."""

    engine: Engine
    window: int

    def logits_after(self, ids: list[int]) -> Array:
        seen = ids[-self.window :]
        # The model is causal, so padding on the right changes nothing. It keeps the shapes few.
        row = np.pad(seen, (0, _size_for(len(seen), _SHORTEST_ROW, self.window) - len(seen)))
        batch = Batch.of(self.engine.config.vocab_size, row[None])
        return self.engine.logits(batch)[0, len(seen) - 1]


class Cached:
    """A context that keeps keys and values for as long as each call only adds tokens to the last.

    A full cache is made again at twice the size. Once it is as large as the window, it is made
    again from the window's later half, so that not every token pays for a pass.
    """

    def __init__(self, engine: Engine, window: int) -> None:
        self.window = window
        self._engine = engine
        self._decoder: Decoder | None = None
        self._known: list[int] = []
        self._room = 0

    def logits_after(self, ids: list[int]) -> Array:
        new = ids[len(self._known) :]
        continues = bool(self._known and new) and ids[: len(self._known)] == self._known
        if self._decoder is None or not continues or len(new) > self._room:
            slides = continues and len(ids) > self.window
            kept = max(self.window // 2, len(new)) if slides else self.window
            new = ids[-min(kept, self.window) :]
            self._room = _size_for(2 * len(new), _SMALLEST_CACHE, self.window)
            self._decoder = None  # so that the next can have its memory
            self._decoder = self._engine.decoder(self._room)
        self._known, self._room = list(ids), self._room - len(new)
        return self._decoder.feed(new)


def context_for(engine: Engine, window: int) -> Context:
    return Cached(engine, window) if engine.config.has_kv_cache else Recomputed(engine, window)


def _size_for(tokens: int, least: int, most: int) -> int:
    """The next power of two, within these limits."""
    return min(max(1 << (tokens - 1).bit_length(), least), most)
