"""The oracle's penalty and filters against transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers

from gradgate.oracle.ops.next_token import kept_tokens, penalized
from gradgate.oracle.spec.sampling import Sampling


@pytest.mark.parametrize("penalty", [1.0, 1.3, 0.7])
@pytest.mark.parametrize("min_p", [0, 0.05])
@pytest.mark.parametrize("top_p", [1, 0.9, 0.3, 1e-9])
@pytest.mark.parametrize("top_k", [1, 20, 1000])
def test_the_same_tokens_are_kept_with_the_same_scores(rng, top_k, top_p, min_p, penalty):
    how = Sampling(0.8, top_k, top_p, min_p, penalty)
    logits, history = rng.normal(0, 2, (8, 300)), rng.integers(300, size=(8, 100))
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.TemperatureLogitsWarper(how.temperature),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    theirs = processors(torch.tensor(history), torch.tensor(logits)).numpy()
    for own, seen, expected in zip(logits, history, theirs, strict=True):
        scores = penalized(own, np.bincount(seen, minlength=300), how) / how.temperature
        kept = kept_tokens(scores - scores.max(), how)
        assert kept.tolist() == np.flatnonzero(np.isfinite(expected)).tolist()
        np.testing.assert_allclose(scores[kept], expected[kept], rtol=1e-12)
