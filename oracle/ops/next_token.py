"""Drawing the next token, as oracle/spec/sampling.py describes it. There is no backward.

Each token gets its own Gumbel noise, and the largest sum wins. So a rounding error changes the
draw only where two sums nearly tie, and not for all tokens after some place in a cumulative sum.
"""

import numpy as np

from gradgate.oracle.ops.dropout import philox
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.sampling import NOT_FINITE, Sampling


def next_token(logits: Array, counts: Array | None, key: int, index: int, how: Sampling) -> int:
    """logits, counts (V,) -> the token number `index` of the sample with this 64-bit key."""
    if not np.isfinite(logits).all():
        return NOT_FINITE
    logits = penalized(logits.astype(np.float64), counts, how)[: how.known or None]
    if how.temperature == 0:
        return int(logits.argmax())
    with np.errstate(over="ignore"):  # a tiny temperature gives exp(-inf), which is right
        scores = (logits - logits.max()) / how.temperature
    tokens = kept_tokens(scores, how)
    return int(tokens[(scores[tokens] + gumbel_noise(tokens, key, index)).argmax()])


def penalized(logits: Array, counts: Array | None, how: Sampling) -> Array:
    """A token's count is twice the times that it was drawn, plus 1 if the prompt has it."""
    if counts is None:
        return logits
    drawn, factor = counts // 2, np.where(counts, how.repetition_penalty, 1)
    logits = np.where(logits < 0, logits * factor, logits / factor)
    return logits - how.presence_penalty * (drawn > 0) - how.frequency_penalty * drawn


def kept_tokens(scores: Array, how: Sampling) -> Array:
    """scores (V,), of which the largest is 0 -> the tokens that top-k, top-p and min-p keep."""
    least = -np.inf
    if 0 < how.top_k < scores.size:
        least = np.partition(scores, -how.top_k)[-how.top_k]
    if how.top_p < 1:
        kept = scores[scores >= least]
        # Those below this cannot add up to 1 - top_p, and sorting them would take longest.
        ranked = np.sort(kept[kept >= np.log((1 - how.top_p) / kept.size / 2)])[::-1]
        least = ranked[
            np.searchsorted(np.exp(ranked).cumsum()[:-1], how.top_p * np.exp(kept).sum())
        ]
    if how.min_p:
        least = max(least, np.log(how.min_p))
    return np.flatnonzero(scores >= least)


def gumbel_noise(tokens: Array, key: int, index: int) -> Array:
    """Token t takes word t % 4 of Philox at the counter (t // 4, index, the key's two halves)."""
    words = np.choose(tokens % 4, philox(tokens // 4, index, key & 0xFFFFFFFF, key >> 32))
    return -np.log(-np.log1p(-(words + 0.5) / 2**32))
