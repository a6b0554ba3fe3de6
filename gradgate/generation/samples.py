"""A sample in token ids: what it continues, its random key, and what has been drawn for it."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False)
class Sample:
    """Up to `tokens` after a prompt, whose first `history` tokens may begin a later prompt too."""

    prompt: list[int]
    key: int
    tokens: int
    history: int = 0
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False

    @property
    def left(self) -> int:
        """How many more tokens it may draw."""
        return 0 if self.stopped else self.tokens - len(self.ids)

    def stop_after(self, tokens: int) -> None:
        del self.ids[tokens:], self.logprobs[tokens:]
        self.stopped = True


def sample_keys(seed: int, prompts: Iterable[Sequence[int]], samples: int) -> Iterator[int]:
    """Yield the 64-bit keys of so many samples of each prompt.

    A key depends on the seed, the prompt's ids and the sample's index among that prompt's. A prompt
    that comes again goes on counting, so that it gets other samples.
    """
    counts: Counter[bytes] = Counter()
    for prompt in prompts:
        digest = hashlib.blake2b(np.asarray(prompt, "<i4").tobytes(), digest_size=16).digest()
        for index in range(counts[digest], counts[digest] + samples):
            key = hashlib.blake2b(digest + f"{seed:x} {index}".encode(), digest_size=8)
            yield int.from_bytes(key.digest(), "little")
        counts[digest] += samples
