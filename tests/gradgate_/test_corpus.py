"""The rows that a stream of tokens is trained and scored in."""

import numpy as np
import pytest

from gradgate.formats.long_array import LongArray
from gradgate.training.batches.corpus import Corpus, usual_tail
from gradgate.training.settings import Settings


def rows_at(corpus, steps, **settings):
    settings = Settings(**{"steps": 99, "batch_size": 2, "seq_len": 8, "lr": 1} | settings)
    batches = [batch for step in steps for batch in corpus.batches_at(step, settings)]
    for batch in batches:
        assert np.array_equal(batch.targets, (batch.input_ids + 1) % corpus.training.size)
    return np.concatenate([batch.input_ids for batch in batches])


def test_each_epoch_trains_every_token_once_and_none_of_the_tail():
    corpus = Corpus.split(LongArray.of(np.arange(100)), 20, 100, 8)
    first, second = np.split(rows_at(corpus, range(1, 11)), 2)
    assert sorted(first.flat) == sorted(second.flat) == list(range(80))
    assert not np.array_equal(first, second)


def test_the_order_depends_only_on_the_seed_and_the_step():
    corpus = Corpus.split(LongArray.of(np.arange(100)), 20, 100, 8)
    rows = rows_at(corpus, range(1, 13))
    assert np.array_equal(rows_at(corpus, [7]), rows[12:14])
    assert np.array_equal(rows_at(corpus, [1], batch_size=8, accumulation_steps=3), rows)
    assert not np.array_equal(rows_at(corpus, range(1, 13), seed=1), rows)


@pytest.mark.parametrize("held_out", [2, 17, 18, 33])
def test_held_out_batches_share_one_shape_and_score_each_token_once(held_out):
    corpus = Corpus.split(LongArray.of(np.arange(100)), held_out, 100, 8)
    batches = list(corpus.held_out_batches(Settings(steps=1, batch_size=2, seq_len=8, lr=1)))
    assert {batch.shape for batch in batches} == {(2, 8)}
    input_ids = np.concatenate([batch.input_ids[batch.targets >= 0] for batch in batches])
    targets = np.concatenate([batch.targets[batch.targets >= 0] for batch in batches])
    assert targets.tolist() == (input_ids + 1).tolist() == list(range(101 - held_out, 100))


@pytest.mark.parametrize(("size", "held_out"), [(1000, 50), (2_000_000, 65536)])
def test_the_default_tail(size, held_out):
    corpus = Corpus.split(LongArray.of(np.zeros(size, np.int32)), usual_tail(size), 1, 8)
    assert corpus.held_out.size == held_out
