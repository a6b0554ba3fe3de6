"""Sampling text. Each token comes from a fresh pass over the last `window` tokens."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gradgate.tokenizer import Tokenizer
from oracle.spec.arrays import Array
from oracle.spec.batch import Batch
from oracle.spec.engine import Engine
from oracle.spec.errors import GradgateError

DEFAULT_WINDOW = 512
_SHORTEST_ROW = 32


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
        order = np.argsort(-logits, kind="stable")
        with np.errstate(over="ignore"):  # a tiny temperature gives exp(-inf), which is right
            odds = np.exp((logits[order] - logits.max()) / self.temperature)
        running = odds.cumsum()
        kept = odds[: np.searchsorted(running, self.top_p * running[-1]) + 1]
        return int(order[rng.choice(kept.size, p=kept / kept.sum())])


def encode_prompt(prompt: str, tokenizer: Tokenizer) -> list[int]:
    """A model needs a token to continue from, so an empty prompt stands for a line break."""
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise GradgateError("The prompt is not valid UTF-8.") from None
    if ids := tokenizer.encode(prompt or "\n").tolist():
        return ids
    if tokenizer.end_of_text is None:
        raise GradgateError("The tokenizer finds no token in the prompt; give --prompt some text.")
    return [tokenizer.end_of_text]


def continuation(
    engine: Engine,
    tokenizer: Tokenizer,
    prompt: Sequence[int],
    sampler: Sampler,
    window: int,
    seed: int | None,
) -> Iterator[int]:
    """Tokens after the prompt, for as long as they are taken or until the model ends the text."""
    rng = np.random.default_rng(seed)
    ids = list(prompt)
    while True:
        seen = ids[-window:]
        # The model is causal, so padding on the right changes nothing. It keeps the shapes few.
        row = np.pad(seen, (0, _row_length(len(seen), window) - len(seen)))
        with np.errstate(all="ignore"):  # the sampler says so if anything overflowed
            logits = engine.logits(Batch.of(tokenizer.vocab_size, row[None]))
        token = sampler.draw(logits[0, len(seen) - 1, : tokenizer.vocab_size], rng)
        if token == tokenizer.end_of_text:
            return
        ids.append(token)
        yield token


def _row_length(tokens: int, window: int) -> int:
    """The next power of two, at most the window."""
    return min(max(1 << (tokens - 1).bit_length(), _SHORTEST_ROW), window)
