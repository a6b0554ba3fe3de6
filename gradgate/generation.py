"""Sampling text, a token at a time."""

import math
import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.config import ModelConfig, RwkvConfig
from gradgate.oracle.spec.engine import Decoder, Engine
from gradgate.oracle.spec.errors import GradgateError
from gradgate.terminal import note
from gradgate.tokenization.tokenizer import Tokenizer

_SHORTEST_ROW = 32
_SMALLEST_CACHE = 2048


@dataclass(frozen=True)
class Sampler:
    """Temperature 0 is greedy. `top_p` keeps the likeliest tokens that together reach it."""

    temperature: float
    top_p: float

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise GradgateError(
                f"--temperature must be finite and at least 0, not {self.temperature}."
            )
        if not 0 < self.top_p <= 1:
            raise GradgateError(f"--top-p must be above 0 and at most 1, not {self.top_p}.")

    def draw(self, logits: Array, rng: np.random.Generator) -> int:
        """logits (V,) -> a token."""
        logits = logits.astype(np.float64)
        if not np.isfinite(logits).all():
            raise GradgateError("The model's logits are not finite, so nothing can be sampled.")
        if self.temperature == 0:
            return int(logits.argmax())
        with np.errstate(over="ignore"):  # a tiny temperature gives exp(-inf), which is right
            odds = np.exp((logits - logits.max()) / self.temperature)
        # Tokens below this share cannot add up to 1 - top_p, and sorting them would take longest.
        total = odds.sum()
        likely = np.flatnonzero(odds >= (1 - self.top_p) * total / odds.size / 2)
        order = likely[np.argsort(-logits[likely], kind="stable")]
        kept = odds[order[: np.searchsorted(odds[order].cumsum(), self.top_p * total) + 1]]
        return int(order[rng.choice(kept.size, p=kept / kept.sum())])


def check_text(prompt: str) -> None:
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise GradgateError("The prompt is not valid UTF-8.") from None


def encode_prompt(prompt: str, tokenizer: Tokenizer) -> list[int]:
    """A model needs a token to continue from. Without a start token, a line break stands in."""
    ids, start = tokenizer.encode(prompt).tolist(), tokenizer.start_of_text
    ids = ids if ids[: len(start)] == start else start + ids
    if ids := ids or tokenizer.encode("\n").tolist():
        return ids
    if tokenizer.end_of_text is None:
        raise GradgateError("The tokenizer finds no token in the prompt; give --prompt some text.")
    return [tokenizer.end_of_text]


class Context(Protocol):
    """A model that sees at most the last `window` tokens."""

    window: int

    def logits_after(self, ids: list[int]) -> Array:
        """(V,)."""


@dataclass
class Recomputed:
    """Each token costs a fresh pass over the window."""

    engine: Engine
    vocab_size: int
    window: int

    def logits_after(self, ids: list[int]) -> Array:
        seen = ids[-self.window :]
        # The model is causal, so padding on the right changes nothing. It keeps the shapes few.
        row = np.pad(seen, (0, _size_for(len(seen), _SHORTEST_ROW, self.window) - len(seen)))
        return self.engine.logits(Batch.of(self.vocab_size, row[None]))[0, len(seen) - 1]


class Cached:
    """Keeps keys and values for as long as each call only adds tokens to the last.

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


def context_for(engine: Engine, config: ModelConfig, window: int) -> Context:
    if isinstance(config, RwkvConfig):
        return Recomputed(engine, config.vocab_size, window)
    return Cached(engine, window)


class Writer:
    """Samples until one of `stop_ids`. `ended` says whether the last text got that far."""

    def __init__(
        self,
        context: Context,
        tokenizer: Tokenizer,
        sampler: Sampler,
        stop_ids: Container[int],
        seed: int | None,
    ) -> None:
        self._context, self._tokenizer = context, tokenizer
        self._sampler, self._stop_ids = sampler, stop_ids
        self._rng = np.random.default_rng(seed)
        self.ended = False

    def tokens_after(self, prompt: Sequence[int]) -> Iterator[int]:
        """For as long as they are taken, or until the model ends the text."""
        ids, self.ended = list(prompt), False
        while True:
            with np.errstate(all="ignore"):  # the sampler says so if anything overflowed
                logits = self._context.logits_after(ids)
            token = self._sampler.draw(logits[: self._tokenizer.vocab_size], self._rng)
            if token in self._stop_ids:
                self.ended = True
                return
            ids.append(token)
            yield token

    def text_after(self, prompt: Sequence[int], tokens: int) -> Iterator[str]:
        if len(prompt) > (window := self._context.window):
            note(f"The model sees only the last {window} of the prompt's tokens; see --window.")
        sampled = islice(self.tokens_after(prompt), min(tokens, sys.maxsize))
        return self._tokenizer.decode(sampled, prompt)

    def reply_to(self, prompt: Sequence[int], tokens: int, ends: Sequence[str]) -> Iterator[str]:
        """Without the space that some templates put between a reply and its header."""
        for number, piece in enumerate(self._until(ends, self.text_after(prompt, tokens))):
            yield piece if number else piece.removeprefix(" ")

    def _until(self, ends: Sequence[str], pieces: Iterable[str]) -> Iterator[str]:
        """Text that may be the start of one of the `ends` waits until that is known."""
        held = ""
        for piece in pieces:
            held += piece
            if found := [held.index(end) for end in ends if end in held]:
                held, self.ended = held[: min(found)], True
                break
            starts = (n for n in range(len(held)) if any(end.startswith(held[n:]) for end in ends))
            if sure := next(starts, len(held)):
                yield held[:sure]
                held = held[sure:]
        yield "" if self.ended and held.isspace() else held  # the gap before the next turn


def _size_for(tokens: int, least: int, most: int) -> int:
    """The next power of two, within these limits."""
    return min(max(1 << (tokens - 1).bit_length(), least), most)
