"""Dropout's masks, and the gradients of an adapter that has it."""

from dataclasses import replace

import numpy as np
import pytest

from gradgate.oracle.model import loss_and_grads
from gradgate.oracle.ops.dropout import dropout_forward, dropout_mask, philox
from gradgate.oracle.spec.dropout import Dropout
from gradgate.parity import samples
from gradgate.parity.gate.cases.whole_models import ONE_LAYER, adapted, dropping
from gradgate.parity.spec.differences import check_slopes


def test_philox_gives_random123s_known_answer():
    assert [int(x) for x in philox(0, 0, 0, 0)] == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize("rate", [0.05, 0.5])
def test_masks_have_their_rate_and_are_independent(rate):
    keys = np.arange(-500, 500)
    q, k = (dropout_mask(keys, 1001, *Dropout.of(rate, module)) for module in ("q_proj", "k_proj"))
    assert 1 - q.mean() == pytest.approx(rate, abs=0.002)
    assert dropout_forward(np.ones(1001), keys, *Dropout.of(rate, "q")).mean() == pytest.approx(
        1, abs=0.004
    )
    for a, b in ((q, k), (q[1:], q[:-1]), (q[:, 1:], q[:, :-1]), (q[:, 8:], q[:, :-8])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.004


def test_the_gradients_are_those_of_the_loss_with_the_same_masks(rng):
    config = dropping(adapted(ONE_LAYER, 3))
    weights = {name: x.astype(float) for name, x in samples.random_weights(rng, config).items()}
    plain = samples.random_batch(rng, config.vocab_size, samples.document_positions(2, 5))
    batch = samples.with_dropout(rng, plain, config)

    def loss(weights, batch=batch, config=config):
        return np.array([loss_and_grads(batch, weights, config, (1, 0))[0]])

    _, grads = loss_and_grads(batch, weights, config, (1, 0))
    assert all(check.passed for check in check_slopes(loss, weights, grads))
    without = replace(config, lora=replace(config.lora, dropout=0))
    assert loss(weights) != loss(weights, plain) == loss(weights, batch, without)
