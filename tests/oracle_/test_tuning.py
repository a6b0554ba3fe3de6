"""RWKV with an adapter, a learnt state, or only its attention trained."""

from dataclasses import replace

import numpy as np
import pytest

from gradgate.oracle.model import model_logits
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.families.rwkv import RwkvConfig
from gradgate.oracle.spec.lora import Lora
from gradgate.oracle.spec.parameters import parameter_table, trainable_table
from tests.oracle_.samples import (
    CONFIG,
    check_weighted_gradients,
    packed,
    random_batch,
    random_weights,
)

NARROW = replace(CONFIG, width=64, rwkv_blocks=2, attention_blocks=1)
LORA = Lora(3, 5, tuple(RwkvConfig.projections))


@pytest.mark.parametrize(
    ("change", "count", "mark"),
    [
        ({"lora": LORA}, 36, "lora_"),
        ({"train_only": "state"}, 2, "time_state"),
        ({"train_only": "attention"}, 11, "moba."),
    ],
)
def test_gradient_of_all_that_is_trained(rng, change, count, mark):
    config = replace(NARROW, **change)
    weights, batch = random_weights(rng, config), random_batch(rng, packed([2, 8], [10]))
    trained = {name: weights[name] for name in trainable_table(config)}
    assert [mark in name for name in trained] == [True] * count
    check_weighted_gradients(batch, weights, config)


def test_a_state_of_zeros_changes_nothing(rng):
    config = replace(NARROW, train_only="state")
    weights, batch = random_weights(rng, config), random_batch(rng, packed([10]))
    plain = model_logits(batch, {n: weights[n] for n in parameter_table(NARROW)}, NARROW)
    assert np.abs(model_logits(batch, weights, config) - plain).max() > 1e-2
    zeros = {name: 0 * weights[name] for name in trainable_table(config)}
    np.testing.assert_array_equal(model_logits(batch, weights | zeros, config), plain)


def test_only_the_six_large_matrices_are_quantised():
    table = parameter_table(replace(NARROW, quantize="nf4", lora=LORA))
    own = {name.split(".", 3)[-1] for name, p in table.items() if p.quantized and "blocks" in name}
    assert own == {f"{path}.weight" for path in RwkvConfig.projections.values()}
    assert sum(p.quantized for p in table.values()) == 3 * 6


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"segment": 8}, "RWKV-X takes no segments"),
        ({"lora": Lora()}, "must be one of r, k, v, o, up, down, not 'q'"),
        ({"lora": LORA, "train_only": "state"}, "either an adapter or only the state"),
        ({"train_only": "attention", "attention_blocks": 0}, "no attention blocks"),
        ({"train_only": "attention", "quantize": "nf4"}, "in a quantised model"),
        ({"train_only": "head"}, "must be one of state, attention"),
    ],
)
def test_what_does_not_go_together_is_refused(change, cause):
    with pytest.raises(GradgateError, match=cause):
        replace(NARROW, **change)
