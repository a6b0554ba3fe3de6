"""RWKV-7 and RWKV-X as whole models."""

from dataclasses import replace

import numpy as np
import pytest

from gradgate.oracle.blocks import attention
from gradgate.oracle.model import loss_and_grads, model_logits
from gradgate.oracle.ops.cross_entropy import cross_entropy_forward
from gradgate.oracle.spec.batch import IGNORED, Batch
from tests.oracle_.finite_differences import check_gradients
from tests.oracle_.samples import (
    CONFIG,
    check_weighted_gradients,
    error,
    packed,
    random_batch,
    random_weights,
    worst_error,
)

NARROW = replace(CONFIG, width=64)
MODELS = {
    "rwkv7": replace(NARROW, rwkv_blocks=3, attention_blocks=0),
    "rwkvx-dense": replace(NARROW, top_k=0),
    "rwkvx-sparse": replace(CONFIG, attention_blocks=2),
}


@pytest.mark.parametrize("name", MODELS)
def test_gradient_of_every_parameter(rng, name):
    config = MODELS[name]
    weights, batch = random_weights(rng, config), random_batch(rng, packed([2, 8], [10]))

    check_weighted_gradients(batch, weights, config)


def test_gradient_of_the_loss_with_ignored_targets(rng):
    weights, batch = random_weights(rng, NARROW), random_batch(rng, packed([8]))
    batch.targets[0, ::3] = IGNORED

    def forward(**weights):
        logits = model_logits(batch, weights, NARROW)
        return cross_entropy_forward(logits, batch.targets).sum()

    def backward(dloss):
        loss, grads = loss_and_grads(batch, weights, NARROW, (dloss, 0.0))
        assert loss == pytest.approx(dloss * forward(**weights), rel=1e-14)
        return grads

    check_gradients(forward, backward, weights, directions=1)


@pytest.mark.parametrize("name", MODELS)
def test_packed_documents_are_as_good_as_alone(rng, name):
    config = MODELS[name]
    weights, both = random_weights(rng, config), random_batch(rng, packed([4, 11]))
    first, second = (
        Batch.of(config.vocab_size, both.input_ids[:, time], both.targets[:, time])
        for time in (slice(4), slice(4, None))
    )
    alone = np.hstack([model_logits(part, weights, config) for part in (first, second)])
    assert error(model_logits(both, weights, config), alone) < 1e-12
    together, a, b = (
        loss_and_grads(x, weights, config, (1.0, 0.0))[1] for x in (both, first, second)
    )
    assert worst_error(together, {name: a[name] + b[name] for name in weights}) < 1e-12


@pytest.mark.parametrize("changed", [slice(4), slice(12, None)], ids=["other-document", "future"])
def test_logits_depend_only_on_their_documents_past(rng, changed):
    weights, batch = random_weights(rng, CONFIG), random_batch(rng, packed([4, 11]))
    before = model_logits(batch, weights, CONFIG)
    batch.input_ids[:, changed] = (batch.input_ids[:, changed] + 1) % CONFIG.vocab_size
    after = model_logits(batch, weights, CONFIG)
    assert np.flatnonzero((after != before).any(axis=-1)).tolist() == list(range(15))[changed]


def test_a_given_selection_replaces_mobas_own(rng, monkeypatch):
    weights, batch = random_weights(rng, CONFIG), random_batch(rng, packed([9]))
    chosen, select = [], attention.select_blocks
    monkeypatch.setattr(
        attention, "select_blocks", lambda *x: chosen.append(select(*x)) or chosen[0]
    )
    own, (selected,) = model_logits(batch, weights, CONFIG), chosen
    selected[0, 8] = 1 - selected[0, 8]  # the last query takes the other of its two blocks
    given = model_logits(batch, weights, CONFIG, selections=[selected])
    assert np.flatnonzero((given != own).any(axis=-1)).tolist() == [8]


def test_l2wrap_scales_with_the_loss_and_leaves_its_value_alone(rng):
    weights, batch = random_weights(rng, NARROW), random_batch(rng, packed([6]))

    def penalty(scale):
        plain_loss, plain = loss_and_grads(batch, weights, NARROW, (scale, 0.0))
        loss, wrapped = loss_and_grads(batch, weights, NARROW, (scale, scale * 1e-4))
        assert loss == plain_loss
        return {name: wrapped[name] - plain[name] for name in weights}

    assert worst_error(penalty(0.25), {name: g / 4 for name, g in penalty(1.0).items()}) < 1e-12
