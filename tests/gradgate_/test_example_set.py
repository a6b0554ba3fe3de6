"""Batches of separate examples: order, padding and the loss's divisor."""

from dataclasses import replace

import numpy as np
import pytest

from gradgate.data.tokens.encoding import mark
from gradgate.oracle.engine import OracleEngine
from gradgate.oracle.spec.batch import IGNORED
from gradgate.oracle.spec.optimizers import AdamW
from tests.gradgate_.example_sets import example, example_set, settings
from tests.gradgate_.models import QWEN3, RWKVX, random_weights

MODELS = pytest.mark.parametrize(
    "config", [QWEN3, replace(RWKVX, chunk=2, top_k=1)], ids=["qwen3", "rwkvx"]
)


def order(steps, count=10, padded=True, **given):
    """The examples of each step. Example n starts with token n, and they differ in length."""
    data = example_set([example([n] * (2 + n % 3)) for n in range(count)], 8, padded=padded)
    return [
        sorted(
            n for b in data.batches_at(step, settings(**given)) for n in b.targets[:, 0] if n >= 0
        )
        for step in steps
    ]


@pytest.mark.parametrize("padded", [True, False])
def test_each_epoch_holds_every_example_once_in_a_new_order(padded):
    steps = order(range(1, 7), padded=padded, batch_size=2, accumulation_steps=2)
    assert list(map(len, steps)) == [4, 4, 2] * 2
    assert sorted(np.concatenate(steps[:3])) == sorted(np.concatenate(steps[3:])) == [*range(10)]
    assert steps[:3] != steps[3:]
    assert steps[0] != [0, 1, 2, 3]


def test_the_order_depends_only_on_the_seed_and_the_step():
    steps = order(range(1, 13), batch_size=4)
    assert order([11, 2], batch_size=4) == [steps[10], steps[1]]
    assert order(range(1, 13), accumulation_steps=4, padded=False) == steps
    assert order(range(1, 13), batch_size=4, seed=1) != steps


def test_padded_batches_come_in_few_shapes_and_the_others_hold_no_padding():
    data = example_set([example([1] * n) for n in range(2, 501)], seq_len=500)
    chosen = settings(batch_size=2)
    batches = [batch for step in range(1, 251) for batch in data.batches_at(step, chosen)]
    assert {b.shape for b in batches} == {(2, T) for T in (64, 96, 128, 192, 256, 384, 500)}
    assert data.largest_shape(chosen) == (2, 500)
    assert sum(batch.trained for batch in batches) == data.trained == sum(range(500))

    exact = replace(data, padded=False)
    assert all(batch.trained == batch.input_ids.size for batch in exact.each_once(2))
    assert exact.largest_shape(chosen) == (1, 499)


def test_a_row_fills_its_bucket_exactly_and_ends_at_its_last_target():
    rows = [mark(np.ones(200), np.arange(200) == last) for last in (96, 97)]
    assert [batch.shape for batch in example_set(rows, 200).each_once(1)] == [(1, 128), (1, 96)]


@MODELS
def test_padding_is_no_target_and_changes_no_logit_though_it_equals_the_end_token(config):
    data = example_set([example([5, 6, 0]), example([7, 8, 9, 10, 0])], seq_len=6)
    (batch,) = data.each_once(2)
    assert batch.input_ids.tolist() == [[7, 8, 9, 10, 0, 0], [5, 6, 0, 0, 0, 0]]
    assert batch.targets.tolist() == [[8, 9, 10, 0] + [IGNORED] * 2, [6, 0] + [IGNORED] * 4]

    engine = OracleEngine(config, random_weights(config), "strict")
    alone = replace(data, padded=False).each_once(2)
    for padded, row in zip(engine.logits(batch), alone, strict=True):
        np.testing.assert_allclose(padded[: row.shape[1]], engine.logits(row)[0], atol=1e-10)


@MODELS
@pytest.mark.parametrize(
    ("padded", "batch_size", "accumulation_steps"), [(True, 2, 1), (True, 1, 2), (False, 2, 1)]
)
def test_rows_with_1_and_9_targets_are_divided_by_10(
    config, padded, batch_size, accumulation_steps
):
    data = example_set([example(range(4), 3), example(range(10, 22), 3)], 16, padded=padded)
    engine = OracleEngine(config, random_weights(config), "strict")
    (nine, dnine), (one, done) = map(engine.loss_and_grads, data.each_once(1))

    batches = data.batches_at(
        1, settings(batch_size=batch_size, accumulation_steps=accumulation_steps)
    )
    report = engine.step(batches, AdamW(lr=0, beta1=0, max_grad_norm=1e30))
    assert report.loss == pytest.approx((one + 9 * nine) / 10, rel=1e-12)
    for name, grad in (
        engine.optimizer_state().moments["m"].items()
    ):  # with beta1 0, the gradient itself
        np.testing.assert_allclose(grad, (done[name] + 9 * dnine[name]) / 10, atol=1e-10)
