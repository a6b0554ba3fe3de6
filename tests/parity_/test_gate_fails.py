"""The gate can fail, and names what is wrong."""

from dataclasses import replace

import numpy as np
import pytest

import gpu.engine
import gpu.schedule
import gpu.transformer.model
from gpu.layers import Norm
from oracle.engine import OracleEngine
from parity.cases import CASES, LLAMA, RAGGED
from parity.large_case import LargeCase
from parity.model_case import ModelCase
from parity.samples import document_positions, random_batch, random_weights
from parity.whole_model import Problem, check_directions, check_values

CONFIG = replace(RAGGED, width=64, attention_blocks=1, chunk=4, top_k=1)
SMALL = ModelCase("small", CONFIG, B=1, T=18, documents=((5,),))


def failures(result):
    return {name for name, _ in result.failures}


@pytest.mark.parametrize("precision", ["strict", "fast"])
def test_the_unedited_case_passes(runtime, precision):
    assert SMALL.run(runtime, precision).passed


@pytest.mark.parametrize(
    ("file", "old", "new", "case", "named"),
    [
        ("wkv", "handed_on = carried +", "handed_on =", "wkv7-carried", "op wkv_backward.dw"),
        ("wkv", "state[c] = Tile{};", "{}", "wkv7-carried", "op wkv_forward.y"),
        (
            "attention",
            "own_end = t + 1;",
            "own_end = t + 2;",
            "moba-tied",
            "op attention_forward.y",
        ),
        ("moba", "score > best[i]", "score < best[i]", "moba-skipping", "op moba_select.out"),
        ("gates", "rate - in(da)", "rate + in(da)", None, "op gates_backward.draw_k"),
        ("readout", "dp[BIAS] += dz;", "dp[BIAS] = dz;", None, "op readout_backward.dvectors[1]"),
        ("cross_entropy", "? l2wrap : 0", "? 0 : 0", "loss-l2wrap", "op cross_entropy.logits"),
        ("attention", "+ turn % group;", ";", "attention-grouped", "op attention_backward.out.k"),
        ("rms_norm", "means[0] + eps", "means[0]", "llama-qlora", "op rms_norm_backward.out"),
        ("rope_table", "gain * sin", "sin", "qwen3-cached", "op rope_table.out"),
        ("rotary", "head.turns ? dx : dy", "dx", "qwen2", "op rotary_backward.dbias.v"),
        ("swiglu", "(1 - open)", "open", "llama-qlora", "op swiglu_backward.gate_up"),
        ("pad", "accumulate ? out[element()] + x : x", "x", "qwen3-lora", "op crop.out"),
        ("nf4", "4 * (i ^ 1)", "4 * i", "nf4", "op nf4_decode.out"),
        ("nf4", "scales[b] - *offset", "scales[b]", "nf4", "op nf4_nest.codes"),
        ("cached_attention", "total * share", "total", "qwen3-cached", "op cached_attention.out"),
        ("adamw", "decay * w + direction", "direction", "adamw", "adamw rwkv.head.weight"),
    ],
)
def test_a_bug_in_a_kernel(plant, file, old, new, case, named):
    assert named in failures(CASES.get(case, SMALL).run(plant(file, old, new), "fast"))


def test_sampling_reaches_the_last_row(plant):
    runtime = plant(
        "embedding",
        "id = ids[row];\n  for (int c = 4",
        "id = ids[min(row, 8ll)];\n  for (int c = 4",
    )
    result = LargeCase("large", CONFIG, B=2, T=5).run(runtime, "fast")
    assert "op embedding_forward.out" in failures(result)


def test_a_stale_bfloat16_copy(emulator, monkeypatch):
    update = gpu.engine.adamw_update

    def into_a_spare(p, state, *rest):
        update(p, state._replace(rounded=p.empty(*state.weight.shape)), *rest)

    monkeypatch.setattr("gpu.engine.adamw_update", into_a_spare)
    assert "graph loss" in failures(SMALL.run(emulator, "fast"))


def test_a_frozen_rate(emulator, monkeypatch):
    settings_of = gpu.engine.settings_of
    monkeypatch.setattr("gpu.engine.settings_of", lambda a, n: settings_of(replace(a, lr=1e-2), n))
    assert "adamw rwkv.emb.weight" in failures(SMALL.run(emulator, "fast"))


def test_memory_that_is_reused_too_soon(emulator):
    assert "graph grad_norm" in failures(replace(SMALL, rest_calls=-1).run(emulator, "fast"))


def test_l2wrap_that_never_reaches_the_kernel(emulator, monkeypatch):
    weights_of = gpu.engine.loss_weights
    monkeypatch.setattr("gpu.engine.loss_weights", lambda batches, _: weights_of(batches, False))
    case = replace(SMALL, config=replace(CONFIG, top_k=0), l2wrap=True)
    assert "l2wrap rwkv.head.weight" in failures(case.run(emulator, "strict"))


def test_a_missing_wait_between_streams(emulator, monkeypatch):
    dependencies = gpu.schedule.dependencies
    monkeypatch.setattr(
        "gpu.schedule.dependencies", lambda x: [set(sorted(d)[-1:]) for d in dependencies(x)]
    )
    assert "graph loss" in failures(SMALL.run(emulator, "fast"))


def test_ops_that_are_right_but_wired_wrongly(emulator, monkeypatch):
    backward = Norm.backward
    monkeypatch.setattr(Norm, "backward", lambda self, dy, dresidual=None: backward(self, dy))
    named = failures(SMALL.run(emulator, "fast"))
    assert "cosine rwkv.emb.weight" in named
    assert all(name.startswith("cosine") for name in named)


@pytest.mark.parametrize("precision", ["strict", "fast"])
def test_a_tied_head_whose_gradient_is_overwritten(emulator, monkeypatch, precision):
    backward = gpu.transformer.model.embedding_backward
    monkeypatch.setattr(
        "gpu.transformer.model.embedding_backward", lambda *x: backward(*x[:-1], accumulate=False)
    )
    named = failures(ModelCase("tied", LLAMA, B=1, T=9).run(emulator, precision))
    assert [name.removeprefix("cosine ") for name in named] == ["model.embed_tokens.weight"]


def test_each_corrupted_gradient_is_named(rng):
    config = replace(CONFIG, top_k=0)
    weights, batch = random_weights(rng, config), random_batch(rng, 75, document_positions(1, 6))
    oracle, problem = (
        OracleEngine(config, weights, "strict"),
        Problem(config, weights, [batch], False, [], ()),
    )
    (loss, grads), logits = oracle.loss_and_grads(batch), oracle.logits(batch)
    for name, grad in grads.items():
        wrong = grad.copy()
        wrong.flat[-1] += 2e-3 * np.abs(grad).max()
        checks = check_values(problem, loss, logits, grads | {name: wrong})
        assert [check.name for check in checks if not check.passed] == [name]
    flipped = check_directions(problem, {name: -grad for name, grad in grads.items()})
    assert not any(check.passed for check in flipped)


def test_a_zero_gradient_that_the_case_did_not_declare(emulator, monkeypatch):
    case = replace(SMALL, T=1, documents=())
    assert case.run(emulator, "strict").passed
    monkeypatch.setattr("parity.model_case.ZERO_FOR_ONE_TOKEN", ())
    assert {"rwkv.blocks.0.att.w0", "op wkv_backward.da"} <= failures(case.run(emulator, "strict"))
