"""Transformers on the `cpu` back end: what is frozen, what is quantised, and the decoder."""

from collections import Counter
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from gradgate.oracle.engine import OracleEngine
from gradgate.oracle.ops.nf4 import dequantize, quantize
from gradgate.oracle.spec.batch import IGNORED
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.lora import Lora
from gradgate.oracle.spec.optimizers import AdamW
from gradgate.oracle.spec.parameters import parameter_table
from tests.oracle_.samples import (
    CONFIG,
    QWEN3,
    error,
    packed,
    random_batch,
    random_weights,
    worst_error,
)

V = QWEN3.vocab_size
ADAMW = AdamW(lr=1e-2, weight_decay=0.1)
LORA = replace(QWEN3, lora=Lora(rank=3, alpha=2))
QUERY, KEY = (f"model.layers.1.self_attn.{c}_proj.weight" for c in "qk")


@pytest.fixture(params=[QWEN3, replace(LORA, quantize="nf4-double")], ids=["full", "qlora"])
def config(request):
    return request.param


@pytest.fixture
def engine(rng, config):
    return OracleEngine(config, random_weights(rng, config), "strict")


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


@pytest.mark.parametrize("ends", [[9], [1, 2, 3, 4, 5, 6, 7, 8, 9], [4, 5, 9]])
def test_the_decoder_equals_a_full_pass(engine, batch, ends):
    ids, decoder = batch.input_ids[0].tolist(), engine.decoder(9)
    expected = engine.logits(batch)[0]
    for start, end in zip([0, *ends], ends, strict=False):
        assert error(decoder.feed(ids[start:end]), expected[end - 1]) < 1e-12


def test_the_decoder_of_fast_stays_in_float32(rng):
    decoder = OracleEngine(LORA, random_weights(rng, LORA), "fast").decoder(3)
    assert [decoder.feed(ids).dtype for ids in ([1, 2], [3])] == [np.float32] * 2


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([], "at least one token"),
        ([1, V], "23, outside the vocabulary"),
        ([-1], "-1, outside the vocabulary"),
        ([1.5], "must hold integers"),
        ([1, 2, 3], "5 tokens do not fit a decoder with room for 4"),
    ],
)
def test_a_refused_feed_changes_nothing(engine, ids, message):
    decoder = engine.decoder(4)
    decoder.feed([7, 8])
    with pytest.raises(GradgateError, match=message):
        decoder.feed(ids)
    assert error(decoder.feed([9, 10]), engine.decoder(4).feed([7, 8, 9, 10])) < 1e-12


def test_a_decoder_needs_room_and_a_transformer(rng):
    with pytest.raises(GradgateError, match="capacity must be"):
        OracleEngine(QWEN3, random_weights(rng, QWEN3), "fast").decoder(0)
    with pytest.raises(GradgateError, match="RWKV-X has no key/value cache"):
        OracleEngine(CONFIG, random_weights(rng, CONFIG), "fast").decoder(8)
