"""The sampling loop: from a prompt's ids to tokens and text, up to a stop."""

import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from gradgate.generation.context import Context
from gradgate.generation.sampler import Sampler, log_probability
from gradgate.terminal import note
from gradgate.tokenization.tokenizer import Tokenizer


class Writer:
    """Samples tokens until one of `stop_ids`. Without a tokenizer, they spell no text.

    Of the last text, `ids` has the tokens, `logprobs` their log-probabilities if it `scores`, and
    `ended` says whether it reached a stop.
    """

    def __init__(
        self,
        context: Context,
        tokenizer: Tokenizer | None,
        sampler: Sampler,
        stop_ids: Container[int],
        seed: int | np.random.Generator | None,
        scores: bool = False,
    ) -> None:
        self._context, self._tokenizer = context, tokenizer
        self._sampler, self._stop_ids = sampler, stop_ids
        self._rng = np.random.default_rng(seed)
        self._scores, self.ended = scores, False
        self.ids: list[int] = []
        self.logprobs: list[float] = []

    def tokens_after(self, prompt: Sequence[int]) -> Iterator[int]:
        """Yield tokens for as long as they are taken, or until the model ends the text."""
        ids, self.ids, self.logprobs, self.ended = list(prompt), [], [], False
        known = self._tokenizer.vocab_size if self._tokenizer else None
        while True:
            with np.errstate(all="ignore"):  # the sampler says so if anything overflowed
                logits = self._context.logits_after(ids)
            token = self._sampler.draw(logits[:known], self._rng)
            self.ids.append(token)
            if self._scores:
                self.logprobs.append(log_probability(logits, token))
            if token in self._stop_ids:
                self.ended = True
                return
            ids.append(token)
            yield token

    def text_after(
        self, prompt: Sequence[int], tokens: int, shown: Container[int] = ()
    ) -> Iterator[str]:
        if len(prompt) > (window := self._context.window):
            note(f"The model sees only the last {window} of the prompt's tokens; see --window.")
        sampled = islice(self.tokens_after(prompt), min(tokens, sys.maxsize))
        if not self._tokenizer:
            return ("" for _ in sampled)
        return self._tokenizer.decode(sampled, prompt, shown)

    def reply_to(
        self, prompt: Sequence[int], tokens: int, ends: Sequence[str], tags: Container[int] = ()
    ) -> Iterator[str]:
        """Yield a reply's text and `tags`, without the space that some templates put before it."""
        for number, piece in enumerate(self._until(ends, self.text_after(prompt, tokens, tags))):
            yield piece if number else piece.removeprefix(" ")

    def _until(self, ends: Sequence[str], pieces: Iterable[str]) -> Iterator[str]:
        """Yield the text before the first of `ends`, holding back what may be the start of one."""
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
