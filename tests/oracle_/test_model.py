"""The whole model."""

from dataclasses import replace

import numpy as np
import pytest

from gradgate.oracle.ops.cross_entropy import cross_entropy_forward
from gradgate.oracle.rwkv.model import forward_and_backward, model_backward, model_forward
from gradgate.oracle.spec.batch import IGNORED, Batch
from tests.oracle_.finite_differences import check_gradients
from tests.oracle_.samples import CONFIG, error, packed, random_batch, random_weights, worst_error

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

    def forward(**weights):
        return model_forward(batch, weights, config)[0]

    def backward(dlogits):
        return model_backward(dlogits, model_forward(batch, weights, config)[1], weights, config)

    check_gradients(forward, backward, weights, directions=1)


def test_gradient_of_the_loss_with_ignored_targets(rng):
    weights, batch = random_weights(rng, NARROW), random_batch(rng, packed([8]))
    batch.targets[0, ::3] = IGNORED

    def forward(**weights):
        logits, _ = model_forward(batch, weights, NARROW)
        return cross_entropy_forward(logits, batch.targets).sum()

    def backward(dloss):
        outcome = forward_and_backward(batch, weights, NARROW, (dloss, 0.0))
        assert outcome.loss == pytest.approx(dloss * forward(**weights), rel=1e-14)
        return outcome.grads

    check_gradients(forward, backward, weights, directions=1)


@pytest.mark.parametrize("name", MODELS)
def test_packed_documents_are_as_good_as_alone(rng, name):
    config = MODELS[name]
    weights, both = random_weights(rng, config), random_batch(rng, packed([4, 11]))
    first, second = (
        Batch.of(config.vocab_size, both.input_ids[:, time], both.targets[:, time])
        for time in (slice(4), slice(4, None))
    )
    together, a, b = (
        forward_and_backward(batch, weights, config, (1.0, 0.0)) for batch in (both, first, second)
    )
    assert error(together.logits, np.hstack([a.logits, b.logits])) < 1e-12
    assert worst_error(together.grads, {n: a.grads[n] + b.grads[n] for n in weights}) < 1e-12


@pytest.mark.parametrize("changed", [slice(4), slice(12, None)], ids=["other-document", "future"])
def test_logits_depend_only_on_their_documents_past(rng, changed):
    weights, batch = random_weights(rng, CONFIG), random_batch(rng, packed([4, 11]))
    before, _ = model_forward(batch, weights, CONFIG)
    batch.input_ids[:, changed] = (batch.input_ids[:, changed] + 1) % CONFIG.vocab_size
    after, _ = model_forward(batch, weights, CONFIG)
    assert np.flatnonzero((after != before).any(axis=-1)).tolist() == list(range(15))[changed]


def test_a_given_selection_replaces_mobas_own(rng):
    weights, batch = random_weights(rng, CONFIG), random_batch(rng, packed([9]))
    own, saved = model_forward(batch, weights, CONFIG)
    selected = saved.blocks[-1].att.selected.copy()
    selected[0, 8] = 1 - selected[0, 8]  # the last query takes the other of its two blocks
    given, _ = model_forward(batch, weights, CONFIG, selections={0: selected})
    assert np.flatnonzero((given != own).any(axis=-1)).tolist() == [8]


def test_l2wrap_scales_with_the_loss_and_leaves_its_value_alone(rng):
    weights, batch = random_weights(rng, NARROW), random_batch(rng, packed([6]))

    def penalty(scale):
        plain = forward_and_backward(batch, weights, NARROW, (scale, 0.0))
        wrapped = forward_and_backward(batch, weights, NARROW, (scale, scale * 1e-4))
        assert wrapped.loss == plain.loss
        return {name: wrapped.grads[name] - plain.grads[name] for name in weights}

    assert worst_error(penalty(0.25), {name: g / 4 for name, g in penalty(1.0).items()}) < 1e-12
