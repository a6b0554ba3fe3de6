"""Choosing the next token from its logits."""

from dataclasses import dataclass

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError


@dataclass(frozen=True)
class Sampler:
    """Draws from the likeliest tokens that together reach `top_p`. Temperature 0 is greedy."""

    temperature: float
    top_p: float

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


def log_probability(logits: Array, token: int) -> float:
    """The log-softmax of logits (V,) at one token."""
    shifted = logits.astype(np.float64) - float(logits.max())
    return float(shifted[token] - np.log(np.exp(shifted).sum()))
