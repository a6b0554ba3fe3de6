"""The transformers as whole models."""

from dataclasses import replace

import numpy as np
import pytest

from gradgate.oracle.model import dense_weights, loss_and_grads, model_logits, model_logprobs
from gradgate.oracle.ops.cross_entropy import cross_entropy_forward
from gradgate.oracle.spec.batch import IGNORED, Batch
from gradgate.oracle.spec.families import TRANSFORMERS
from gradgate.oracle.spec.lora import Lora, adapter_names
from gradgate.oracle.spec.parameters import parameter_table, trainable_table
from gradgate.parity.samples import as_family
from tests.oracle_.finite_differences import check_gradients
from tests.oracle_.samples import (
    QWEN3,
    check_weighted_gradients,
    error,
    packed,
    random_batch,
    random_weights,
    watched_matmuls,
    worst_error,
)

V = QWEN3.vocab_size
SUMMED = (1.0, 0.0)  # every target counts once, and there is no L2Wrap
MODELS = {
    "llama": as_family(QWEN3, "llama", tied=True),
    "qwen2": as_family(QWEN3, "qwen2", kv_heads=1),
    "qwen3": QWEN3,
    "lora": as_family(QWEN3, "qwen2", kv_heads=6, tied=True, lora=Lora(rank=3, alpha=2)),
    "qlora": replace(QWEN3, lora=Lora(3, 2, ("k", "down"), rank_stabilized=True), quantize="nf4"),
}
MODELS |= {family: as_family(QWEN3, family) for family in TRANSFORMERS if family not in MODELS}


@pytest.fixture(params=MODELS)
def config(request):
    return MODELS[request.param]


@pytest.fixture
def weights(rng, config):
    return dense_weights(config, random_weights(rng, config), np.float64)


@pytest.fixture
def batch(rng):
    batch = random_batch(rng, packed([2, 7], [9]))
    batch.targets[0, ::3] = batch.targets[1, :4] = IGNORED
    return batch


def product_shapes(run):
    """The shapes of the operands and results of all matrix products."""
    shapes = set()
    with watched_matmuls(lambda x: shapes.add(x.shape)):
        run()
    return shapes


def test_gradient_of_every_trainable_parameter(config, weights, batch):
    def forward(**trainable):
        return -model_logprobs(batch, weights | trainable, config).sum()

    def backward(dloss):
        loss, grads = loss_and_grads(batch, weights, config, (float(dloss), 0.0))
        losses = cross_entropy_forward(model_logits(batch, weights, config), batch.targets)
        assert loss == pytest.approx(dloss * losses.sum(), rel=1e-14)
        return grads

    trainable = {name: weights[name] for name in trainable_table(config)}
    check_gradients(forward, backward, trainable, directions=1)


def test_gradient_with_a_weight_for_each_token(config, weights, batch):
    check_weighted_gradients(batch, weights, config)


def test_l2wrap_reaches_the_untrained_positions_too(rng, batch):
    config = replace(QWEN3, layers=1)
    weights = random_weights(rng, config)

    def forward(**weights):
        return (model_logits(batch, weights, config).max(axis=-1) ** 2).sum() / 2

    def backward(dpenalty):
        return loss_and_grads(batch, weights, config, (0.0, float(dpenalty)))[1]

    check_gradients(forward, backward, weights, directions=1)


def test_float32_stays_float32(config, weights, batch):
    single = dense_weights(replace(config, quantize=None), weights, np.float32)
    dtypes = set()
    with watched_matmuls(lambda x: dtypes.add(x.dtype)):
        _, grads = loss_and_grads(batch, single, config, (1.0, 1e-4))
    assert dtypes | {grad.dtype for grad in grads.values()} == {np.dtype(np.float32)}
    assert worst_error(grads, loss_and_grads(batch, weights, config, (1.0, 1e-4))[1]) < 1e-4


def test_packed_documents_are_as_good_as_alone(rng, config, weights):
    both = random_batch(rng, packed([4, 11]))
    parts = [Batch.of(V, both.input_ids[:, t], both.targets[:, t]) for t in np.s_[:4, 4:]]
    alone = np.hstack([model_logits(part, weights, config) for part in parts])
    assert error(model_logits(both, weights, config), alone) < 1e-12
    together, a, b = (loss_and_grads(x, weights, config, SUMMED)[1] for x in (both, *parts))
    assert worst_error(together, {name: a[name] + b[name] for name in a}) < 1e-12


@pytest.mark.parametrize("changed", [slice(4), slice(12, None)], ids=["other-document", "future"])
def test_logits_depend_only_on_their_documents_past(rng, changed):
    weights, batch = random_weights(rng, QWEN3), random_batch(rng, packed([4, 11]))
    before = model_logits(batch, weights, QWEN3)
    batch.input_ids[:, changed] = (batch.input_ids[:, changed] + 1) % V
    after = model_logits(batch, weights, QWEN3)
    assert np.flatnonzero((after != before).any(axis=-1)).tolist() == list(range(15))[changed]


def test_padding_with_the_end_token_changes_no_logit_and_no_gradient(config, weights):
    end = 2
    short = Batch.of(V, [[5, 9, end]], [[9, end, IGNORED]])
    long = Batch.of(V, [[7, 1, 8, 3, end]], [[1, 8, 3, end, IGNORED]])
    padded = Batch.of(
        V,
        [[*short.input_ids[0], end, end], long.input_ids[0]],
        [[*short.targets[0], IGNORED, IGNORED], long.targets[0]],
    )
    logits = model_logits(padded, weights, config)
    assert error(logits[:1, :3], model_logits(short, weights, config)) < 1e-12
    assert error(logits[1:], model_logits(long, weights, config)) < 1e-12
    together, a, b = (loss_and_grads(x, weights, config, SUMMED)[1] for x in (padded, short, long))
    assert worst_error(together, {name: a[name] + b[name] for name in a}) < 1e-12


def test_the_head_size_need_not_be_the_width_over_the_heads(rng, batch):
    config = replace(QWEN3, width=32, heads=4, head_size=16)
    _, grads = loss_and_grads(batch, random_weights(rng, config), config, SUMMED)
    assert grads["model.layers.0.self_attn.q_proj.weight"].shape == (64, 32)
    assert grads["model.layers.0.self_attn.o_proj.weight"].shape == (32, 64)


def test_a_tied_embedding_collects_the_gradients_of_both_uses(rng, batch):
    tied = replace(QWEN3, tied=True)
    weights = random_weights(rng, tied)
    _, shared = loss_and_grads(batch, weights, tied, SUMMED)
    _, apart = loss_and_grads(
        batch, weights | {QWEN3.head: weights[QWEN3.embedding]}, QWEN3, SUMMED
    )
    apart[QWEN3.embedding] += apart.pop(QWEN3.head)
    assert worst_error(shared, apart) < 1e-14


@pytest.mark.parametrize(("stabilized", "scale"), [(False, 6 / 4), (True, 6 / 2)])
def test_an_adapter_acts_as_if_merged(rng, batch, stabilized, scale):
    config = replace(QWEN3, lora=Lora(4, 6, ("up",), stabilized))
    weights = random_weights(rng, config)
    merged = {name: weights[name].copy() for name in parameter_table(QWEN3)}
    for prefix in [layer.prefix for layer in config.layer_specs]:
        a, b = (weights[name] for name in adapter_names(f"{prefix}mlp.up_proj"))
        merged[f"{prefix}mlp.up_proj.weight"] += scale * b @ a
    assert error(model_logits(batch, weights, config), model_logits(batch, merged, QWEN3)) < 1e-12


def test_the_head_sees_only_the_trained_positions(rng, batch):
    weights = random_weights(rng, QWEN3)
    shapes = product_shapes(lambda: loss_and_grads(batch, weights, QWEN3, SUMMED))
    shapes |= product_shapes(lambda: model_logprobs(batch, weights, QWEN3))
    assert (batch.trained, V) in shapes
    assert (batch.input_ids.size, V) not in shapes


@pytest.mark.parametrize(("lora", "computed"), [(None, True), (Lora(targets=("q",)), False)])
def test_no_gradient_of_a_frozen_matrix_is_computed(rng, batch, lora, computed):
    config = replace(QWEN3, lora=lora)
    weights = random_weights(rng, config)
    shapes = product_shapes(lambda: loss_and_grads(batch, weights, config, SUMMED))
    # Only a weight's gradient multiplies by dy transposed.
    assert ((V, batch.trained) in shapes) == computed
    assert ((config.ffn_width, batch.input_ids.size) in shapes) == computed
