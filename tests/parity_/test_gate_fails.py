"""The gate can fail, and names what is wrong. Most of the evidence is in parity/planted."""

from dataclasses import replace

import numpy as np

from gradgate.oracle.engine import OracleEngine
from gradgate.parity.gate.cases import CASES, SMALL
from gradgate.parity.gate.cases.large import LargeCase
from gradgate.parity.gate.whole_model import Problem, check_directions, value_checker
from gradgate.parity.samples import document_positions, random_batch, random_weights


def failures(result):
    return {name for name, _ in result.failures}


def test_sampling_reaches_the_last_row(plant):
    runtime = plant(
        "embedding",
        "id = ids[row];\n  for (int c = 4",
        "id = ids[min(row, 8ll)];\n  for (int c = 4",
    )
    result = LargeCase("large", SMALL, B=2, T=5).run(runtime, "fast")
    assert "op embedding_forward.out" in failures(result)


def test_each_corrupted_gradient_is_named(rng):
    config = replace(SMALL, top_k=0)
    weights, batch = random_weights(rng, config), random_batch(rng, 75, document_positions(1, 6))
    oracle = OracleEngine(config, weights, "strict")
    problem = Problem(config, weights, [batch], False, [], ())
    (loss, grads), logits = oracle.loss_and_grads(batch), oracle.logits(batch)
    check_values = value_checker(problem)
    for name, grad in grads.items():
        wrong = grad.copy()
        wrong.flat[-1] += 2e-3 * np.abs(grad).max()
        checks = check_values(loss, logits, grads | {name: wrong})
        assert [check.name for check in checks if not check.passed] == [name]
    flipped = check_directions(problem, {name: -grad for name, grad in grads.items()})
    assert not any(check.passed for check in flipped)


def test_a_zero_gradient_that_the_case_did_not_declare(emulator, monkeypatch):
    case = replace(CASES["rwkvx-small"], T=1, documents=())
    assert case.run(emulator, "strict").passed
    monkeypatch.setattr("gradgate.parity.gate.cases.model.ZERO_FOR_ONE_TOKEN", ())
    assert {"rwkv.blocks.0.att.w0", "op gated_wkv_backward.draw_w"} <= failures(
        case.run(emulator, "strict")
    )
