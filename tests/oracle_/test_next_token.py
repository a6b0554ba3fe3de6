"""Drawing the next token: its distribution, its filters and its penalties."""

import numpy as np
import pytest

from gradgate.oracle.ops.next_token import gumbel_noise, kept_tokens, next_token, penalized
from gradgate.oracle.spec.sampling import NOT_FINITE, Sampling

LOGITS = np.array([0.5, 2, -1, 1, 0, 1.5, 1, -0.5])
DISTRIBUTIONS = [
    (Sampling(), range(8)),
    (Sampling(0.8, top_p=0.85), [1, 3, 5, 6]),
    (Sampling(2, top_k=3), [1, 3, 5, 6]),
    (Sampling(top_k=5, top_p=0.6), [1, 5]),
    (Sampling(1.5, min_p=0.3), [0, 1, 3, 5, 6]),
]
CHI_SQUARED = {1: 10.83, 3: 16.27, 4: 18.47, 7: 24.32}  # exceeded once in 1,000, by the degrees


def assert_frequencies(tokens, how, kept):
    """Pearson's test of tokens drawn from LOGITS."""
    assert set(tokens) == set(kept)
    odds = np.exp(LOGITS[kept] / how.temperature)
    expected, observed = len(tokens) * odds / odds.sum(), np.bincount(tokens)[kept]
    assert ((observed - expected) ** 2 / expected).sum() < CHI_SQUARED[len(kept) - 1]


@pytest.mark.parametrize(("how", "kept"), DISTRIBUTIONS)
def test_frequencies_follow_the_distribution(how, kept):
    tokens = [next_token(LOGITS, None, n % 10 << 32 | n % 7, n // 70, how) for n in range(1400)]
    assert_frequencies(tokens, how, kept)


def test_noise_depends_on_the_token_the_index_and_both_halves_of_the_key():
    tokens = np.arange(50_000)
    noises = [gumbel_noise(tokens, *x) for x in ((0, 0), (1, 0), (2**32, 0), (0, 1))]
    noises += [np.roll(noises[0], shift) for shift in (1, 4)]
    assert np.abs(np.corrcoef(noises) - np.eye(6)).max() < 0.02
    assert noises[0].mean() == pytest.approx(np.euler_gamma, abs=0.02)


@pytest.mark.parametrize(
    ("top_p", "kept"), [(1e-30, 1), (0.49, 1), (0.5, 1), (0.51, 2), (0.74, 2), (0.76, 4)]
)
def test_top_p_keeps_the_token_that_crosses_it_and_its_equals(top_p, kept):
    scores = np.log([1, 0.5, 0.25, 0.25])
    assert kept_tokens(scores, Sampling(top_p=top_p)).tolist() == list(range(kept))


def test_the_prompt_counts_only_for_the_repetition_penalty():
    how = Sampling(repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25)
    logits, counts = np.array([4.0, 4, -4, 4, 4]), np.array([0, 1, 1, 2, 7])
    assert penalized(logits, counts, how).tolist() == [4, 2, -8, 1.25, 0.75]


def test_greedy_takes_the_first_of_the_likeliest_known_tokens():
    assert next_token(np.array([0.0, 3, 3, 9]), None, 0, 0, Sampling(0, known=3)) == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_give_no_token(bad):
    assert next_token(np.array([0, bad]), None, 0, 0, Sampling(known=1)) == NOT_FINITE
