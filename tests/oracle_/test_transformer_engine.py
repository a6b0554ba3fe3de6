"""Transformers on the `cpu` back end: what is frozen and what is quantised."""

from collections import Counter
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from gradgate.oracle.engine import OracleEngine
from gradgate.oracle.ops.nf4 import dequantize, quantize
from gradgate.oracle.spec.batch import IGNORED
from gradgate.oracle.spec.lora import Lora
from gradgate.oracle.spec.optimizers import AdamW
from gradgate.oracle.spec.parameters import parameter_table
from tests.oracle_.samples import (
    QWEN3,
    packed,
    random_batch,
    random_weights,
    worst_error,
)

ADAMW = AdamW(lr=1e-2, weight_decay=0.1)
LORA = replace(QWEN3, lora=Lora(rank=3, alpha=2))
QUERY, KEY = (f"model.layers.1.self_attn.{c}_proj.weight" for c in "qk")


@pytest.fixture(params=[QWEN3, replace(LORA, quantize="nf4-double")], ids=["full", "qlora"])
def config(request):
    return request.param


@pytest.fixture
def batch(rng):
    """Two rows, with 1 and 9 targets."""
    batch = random_batch(rng, packed([9], [9]))
    batch.targets[0, :-1] = IGNORED
    return batch


def test_an_adapter_learns_while_its_base_stays_as_it_is(rng, batch):
    weights = random_weights(rng, LORA)
    base = {name: weights[name].astype(np.float32) for name in parameter_table(QWEN3)}
    engine = OracleEngine(LORA, weights | base, "fast")
    losses = [engine.step([batch], ADAMW).loss for _ in range(60)]
    assert losses[-1] < losses[0] / 2
    state = engine.optimizer_state()
    assert (
        engine.weights().keys()
        == state.moments["m"].keys()
        == state.moments["v"].keys()
        == weights.keys() - base
    )
    assert worst_error(engine.frozen_weights(), base) == 0


def test_frozen_weights_share_no_memory_with_the_caller(rng, batch):
    weights = random_weights(rng, LORA)
    engine = OracleEngine(LORA, weights, "strict")
    before = engine.loss(batch)
    for tensors in (weights, engine.frozen_weights()):
        tensors[QUERY] *= 2
    assert engine.loss(batch) == before


@pytest.mark.parametrize("changes", [{"frozen": True}, {"quantize": "nf4"}])
def test_a_model_with_nothing_to_train_still_has_a_loss(rng, batch, changes):
    engine = OracleEngine(replace(QWEN3, **changes), random_weights(rng, QWEN3), "strict")
    expected = OracleEngine(QWEN3, engine.frozen_weights(), "strict").loss(batch)
    assert engine.loss_and_grads(batch) == (pytest.approx(expected, rel=1e-14), {})
    assert not engine.step([batch], ADAMW).applied
    assert (engine.weights(), engine.optimizer_state().updates) == ({}, 0)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
@pytest.mark.parametrize("kind", ["nf4", "nf4-double"])
def test_only_the_projections_are_quantised_and_only_once(rng, kind, dtype):
    config = replace(LORA, quantize=kind, unquantized=(KEY.removesuffix(".weight"),))
    dense = {name: w.astype(dtype) for name, w in random_weights(rng, config).items()}
    # Quantised the other way, so that a second pass would show.
    arrived = quantize(dense[QUERY], double=kind == "nf4")
    engine = OracleEngine(config, dense | {QUERY: arrived}, "strict")

    expected = {name: w.astype(np.float64) for name, w in dense.items()}
    for name in dense:
        if name.endswith("_proj.weight") and name != KEY:
            stored = arrived if name == QUERY else quantize(dense[name], kind == "nf4-double")
            expected[name] = dequantize(stored)
    assert worst_error(engine.weights() | engine.frozen_weights(), expected) == 0


def test_each_stored_tensor_is_taken_once(rng, config):
    taken = Counter()

    class Counting(dict):
        def __getitem__(self, name):
            taken[name] += 1
            return super().__getitem__(name)

    OracleEngine(config, Counting(random_weights(rng, config)), "fast")
    assert taken == dict.fromkeys(parameter_table(config), 1)
