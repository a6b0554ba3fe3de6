"""Tuning RWKV from the command line: adapters, 4 bits, its state, segments and growth."""

import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import gradgate
from gradgate.formats.native.checkpoint import read_checkpoint
from gradgate.formats.weights import LazyWeights
from gradgate.models import read_source
from gradgate.oracle.spec.errors import GradgateError
from gradgate.training.planning.growth import grown
from tests.gradgate_.chats import write_rows
from tests.gradgate_.models import RWKV7, random_weights
from tests.gradgate_.runs import metrics
from tests.gradgate_.torch_files import write_pth

IDS = np.frombuffer(b"the cat sat on the mat\nthe cat sat", np.uint8)[None]
DEEP = replace(RWKV7, rwkv_blocks=4)
MATRICES = ("att.receptance", "att.key", "att.value", "att.output", "ffn.key", "ffn.value")


@pytest.fixture
def rwkv7(tmp_path):
    unused = {"blocks.0.att.v0": np.ones((1, 1, 64), np.float32)}
    return write_pth(tmp_path / "rwkv7.pth", random_weights(DEEP) | unused)


def load(source, **options):
    return gradgate.load(source, backend="cpu", precision="strict", **options)


def losses(run):
    return [row["loss"] for row in metrics(run)]


def changed(before, after):
    return {name for name in after if not np.array_equal(before.get(name, 0), after[name])}


@pytest.mark.parametrize(
    ("flags", "mark", "count"),
    [
        ("--lora-rank 4", "lora_", 48),
        ("--lora-targets att.key,down --quantize nf4", "lora_", 16),
        ("--train-only state --lr 1", "time_state", 4),
        ("--train-only state --quantize nf4-double --lr 1", "time_state", 4),
    ],
)
def test_it_learns_and_only_that_is_saved(train, rwkv7, tmp_path, flags, mark, count):
    result = train(
        "--model", rwkv7, "--steps", 12, "--warmup-steps", 0, "--lr", 0.02, *flags.split()
    )
    assert result.status == 0, result.err
    saved = read_checkpoint(tmp_path / "run/step-000012.h5")
    assert [mark in name for name in saved.weights] == [True] * count

    base, tuned = load(rwkv7, quantize=saved.config.quantize), load(tmp_path / "run")
    assert changed(base.weights(), tuned.weights()) == set(saved.weights)
    before, after = (model.loss_and_grads(IDS[:, :-1], IDS[:, 1:]) for model in (base, tuned))
    assert after.loss < before.loss - 0.1
    assert set(after.grads) == set(saved.weights)


def test_an_adapter_remembers_how_its_base_was_run(train, pth, tmp_path):
    train("--model", pth, "--quantize", "nf4", "--chunk", 4, "--top-k", 1, "--lr", 0.1)
    logits = load(tmp_path / "run").logits(IDS)
    np.testing.assert_array_equal(load(tmp_path / "run/adapter").logits(IDS), logits)
    given = load(pth, adapter=tmp_path / "run")
    np.testing.assert_array_equal(given.logits(IDS), logits)
    assert np.abs(load(tmp_path / "run", top_k=0).logits(IDS) - logits).max() > 1e-2


def test_a_base_that_has_changed_is_refused(train, rwkv7, tmp_path):
    train("--model", rwkv7, "--train-only", "state")
    weights = random_weights(DEEP)
    write_pth(rwkv7, weights | {"ln_out.weight": weights["ln_out.weight"] + 1})
    with pytest.raises(GradgateError, match="is no longer the model"):
        load(tmp_path / "run")


def test_only_replies_are_trained_and_a_state_keeps_them_apart(train, rwkv7, tmp_path):
    rows = [{"question": f"{n} + {n}?", "answer": str(2 * n)} for n in range(1, 5)]
    write_rows(tmp_path / "sums.jsonl", *rows)
    flags = "--model", rwkv7, "--data", "sums.jsonl", "--steps", 1, "--seq-len", 200
    train(*flags, "--batch-size", 1, "--lora-rank", 2, "--pack")
    train(*flags, "--batch-size", 1, "--train-only", "state", "--out", "state")
    (packed,), (apart,) = metrics("run"), metrics("state")
    assert (packed["tokens"], apart["tokens"]) == (4 * 3, 3)  # a space, a digit and the end


@pytest.mark.slow
def test_segments_train_as_whole_rows_do(train, rwkv7, tmp_path):
    flags = "--model", rwkv7, "--precision", "strict", "--lr", 0.01, "--held-out-tokens", 20
    train(*flags, "--out", "whole")
    assert "in segments of 6" in train(*flags, "--segment", 6, "--backend", "emulated").out
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "whole"), rel=1e-4)


def test_new_blocks_start_as_in_rwkvx(rwkv7):
    old, source = random_weights(DEEP), grown(read_source(rwkv7), 2)
    new = dict(source.weights)
    assert [b.prefix for b in source.config.blocks][2::3] == ["moba.0.", "moba.1."]
    np.testing.assert_equal({name: new.pop(f"rwkv.{name}") for name in old}, old)
    for j, before in enumerate((1, 3)):
        for name in MATRICES:
            copy = new.pop(f"moba.{j}.{name}.weight")
            np.testing.assert_array_equal(copy, old[f"blocks.{before}.{name}.weight"])
        for norm in ("ln1", "ln2"):
            assert set(new.pop(f"moba.{j}.{norm}.weight")) == {1}
            assert set(new.pop(f"moba.{j}.{norm}.bias")) == {0}
        mix = 1 - (np.arange(64) / 64) ** ((1 - j / 4) ** 4)
        np.testing.assert_allclose(new.pop(f"moba.{j}.ffn.x_k"), mix[None, None], rtol=1e-6)
    assert not new


def test_neither_growing_nor_saving_holds_the_frozen_tensors(rwkv7):
    source, read = read_source(rwkv7), []
    weights = LazyWeights({name: partial(read.append, name) for name in source.weights})
    source = grown(replace(source, weights=weights), 2)
    frozen = replace(
        source, config=replace(source.config, train_only="attention")
    ).saved_untrained()[0]
    assert (set(frozen), read) == ({f"rwkv.{name}" for name in random_weights(DEEP)}, [])


def test_growth_trains_the_new_blocks_and_then_all(train, rwkv7, tmp_path):
    start = dict(grown(read_source(rwkv7), 2).weights)
    train("--model", rwkv7, "--add-attention", 2, "--train-only", "attention", "--chunk", 4)
    rwkv7.unlink()
    first = load(tmp_path / "run").weights()
    assert changed(start, first) == {name for name in start if name.startswith("moba.")}
    assert train("--model", "run", "--out", "next").status == 0
    shutil.rmtree(tmp_path / "run")
    assert changed(first, load(tmp_path / "next").weights()) == set(start)
    assert read_source(tmp_path / "next").config.chunk == 4


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model rwkv7.pth --add-attention 3", "be one of 1, 2, 4, not 3"),
        ("--model model.pth --add-attention 1", "has attention already"),
        ("--model rwkv7.pth --add-attention 1 --lora-rank 2", "--lora-rank would leave"),
        ("--model rwkv7.pth --add-attention 1 --quantize nf4", "grows a plain model"),
        ("--model rwkv7.pth --train-only attention", "no attention blocks"),
        ("--model rwkv7.pth --train-only state --lora-rank 2", "not both"),
        ("--model rwkv7.pth --train-only state --lora-rank 0", "training only the state"),
        ("--model model.pth --segment 4", "RWKV-X takes no segments"),
        ("--model qwen3 --segment 4", "--segment is for RWKV"),
        ("--model qwen3 --train-only state", "--train-only is for RWKV"),
        ("--train-only state", "needs --model"),
    ],
)
def test_what_does_not_go_together_is_refused(train, rwkv7, pth, qwen3, tmp_path, flags, cause):
    result = train(*flags.split())
    assert (result.status, (tmp_path / "run").exists()) == (2, False)
    assert cause in result.err


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_the_kernels_score_a_frozen_model_as_the_oracle_does(cli, pth, verse, quantize):
    flags = ["eval", verse, "--model", pth, "--limit", 1, "--seq-len", 20, "--precision", "strict"]
    flags += ["--json", *(("--quantize", quantize) if quantize else ())]
    cpu, kernels = (json.loads(cli(*flags, "--backend", x).out) for x in ("cpu", "emulated"))
    assert kernels["loss"] == pytest.approx(cpu["loss"], rel=1e-5)
