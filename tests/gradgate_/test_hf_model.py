import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import load_file

import gradgate
from gradgate import GradgateError
from gradgate.models import read_description, read_source
from gradgate.oracle.spec.parameters import parameter_table
from tests.gradgate_.models import (
    EMBEDDING,
    LLAMA,
    QWEN3,
    edit_json,
    edit_tensors,
    random_weights,
    write_model,
)

WEIGHTS = random_weights(QWEN3)
UP = "model.layers.0.mlp.up_proj.weight"
SHARD = "model-00002-of-00003.safetensors"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(tmp_path):
    return write_model(tmp_path / "sharded", shards=3)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32])
def test_every_tensor_comes_back_exactly(tmp_path, dtype, shards):
    folder = write_model(tmp_path, dtype=dtype, shards=shards)
    assert read_source(folder).weights[UP].dtype == dtype
    found = gradgate.load(folder, backend="cpu").weights()
    assert {tensor.dtype for tensor in found.values()} == {np.dtype(np.float32)}
    np.testing.assert_equal(found, {n: w.astype(dtype).astype("f4") for n, w in WEIGHTS.items()})


def test_a_source_knows_its_place_and_its_small_files(qwen3, monkeypatch):
    (qwen3 / "chat_template.jinja").write_text("{{ é }}", "utf-8")
    monkeypatch.chdir(qwen3.parent)
    source = read_source("qwen3")
    assert (source.config, source.base, source.saved_untrained()) == (QWEN3, str(qwen3), ({}, {}))
    assert source.tokenizer == (qwen3 / "tokenizer.json").read_text()
    assert source.model_files.keys() == {
        "config.json",
        "tokenizer_config.json",
        "chat_template.jinja",
    }
    assert source.model_files["chat_template.jinja"] == "{{ é }}"
    (qwen3 / "model.safetensors").unlink()
    assert read_description("qwen3") == replace(
        source, weights={}, base=None, digest=None, dtype=None
    )


MEASURE = """
import re, sys
from gradgate.models import read_source

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

before = peak()
weights = read_source(sys.argv[1]).weights
for name in weights:
    tensor = weights[name]
streamed = peak()
kept = dict(weights)
print(streamed - before, peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_streaming_holds_two_tensors_at_most(tmp_path, pytestconfig):
    config = replace(QWEN3, vocab_size=16_384, width=512, ffn_width=2048, layers=16)
    table = parameter_table(config)
    write_model(tmp_path, config, {n: np.ones(p.shape, bfloat16) for n, p in table.items()}, None)
    command = [sys.executable, "-c", MEASURE, tmp_path]
    streamed, kept = map(int, subprocess.check_output(command, cwd=pytestconfig.rootpath).split())
    (tmp_path / "model.safetensors").unlink()

    largest = 2 * table[EMBEDDING].size
    assert streamed < 2 * largest + 16 * 2**20
    assert kept > 6 * largest  # so the measure would notice


def test_a_tied_model_may_store_either_matrix_or_both(tmp_path):
    weights = random_weights(LLAMA)
    embedding = weights[EMBEDDING]
    for changes in ({"lm_head.weight": embedding}, {"lm_head.weight": embedding, EMBEDDING: ...}):
        edit_tensors(write_model(tmp_path, LLAMA) / "model.safetensors", changes)
        source = read_source(tmp_path)
        assert source.config == LLAMA
        np.testing.assert_equal(dict(source.weights), weights)


def test_a_head_that_differs_from_its_embedding_is_untied_with_a_warning(tmp_path):
    weights = random_weights(LLAMA)
    weights["lm_head.weight"] = weights[EMBEDDING].copy()
    weights["lm_head.weight"][-1, -1] += 1
    with pytest.warns(UserWarning, match="stay untied"):
        source = read_source(write_model(tmp_path, LLAMA, weights))
    assert source.config == replace(LLAMA, tied=False)
    np.testing.assert_equal(dict(source.weights), weights)


def test_stored_rope_frequencies_are_left_out(qwen3):
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)}
    edit_tensors(qwen3 / "model.safetensors", buffer)
    assert read_source(qwen3).weights.keys() == WEIGHTS.keys()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({UP: ...}, f"lacks the tensor {UP}"),
        ({"lm_head.weight": ...}, "lacks the tensor lm_head.weight"),
        ({"score.weight": WEIGHTS[UP]}, "holds score.weight, which its config has no place for"),
        ({UP: WEIGHTS[UP].T.copy()}, r"has shape \(32, 48\), but its config needs \(48, 32\)"),
        ({UP: WEIGHTS[UP].astype(np.int8)}, f"{UP} in .* is stored as I8"),
    ],
)
def test_a_wrong_tensor_is_found_in_the_header(qwen3, changes, cause):
    edit_tensors(qwen3 / "model.safetensors", changes)
    with pytest.raises(GradgateError, match=cause):
        read_source(qwen3)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32])
def test_a_value_that_is_not_finite_is_named(tmp_path, dtype, value):
    spoilt = WEIGHTS[UP].copy()
    spoilt[0, 0] = 65_504  # float16's largest
    assert (
        read_source(write_model(tmp_path, QWEN3, WEIGHTS | {UP: spoilt}, dtype)).weights[UP].any()
    )
    spoilt[-1, -1] = value
    with pytest.raises(GradgateError, match=f"{UP} in .* holds NaN or infinity"):
        gradgate.load(write_model(tmp_path, QWEN3, WEIGHTS | {UP: spoilt}, dtype), backend="cpu")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda raw: raw[:-1], "is truncated or damaged"),
        (lambda raw: raw[:20], "is truncated or damaged"),
        (lambda raw: b"", "is truncated or damaged"),
        (lambda raw: b"<!DOCTYPE html><html>", "is truncated or damaged"),
        (lambda raw: b"version https://git-lfs.github.com/spec/v1\n", "is only a Git LFS pointer"),
    ],
)
def test_a_damaged_shard_is_named(sharded, spoil, cause):
    (sharded / SHARD).write_bytes(spoil((sharded / SHARD).read_bytes()))
    with pytest.raises(GradgateError, match=f"{SHARD} {cause}"):
        read_source(sharded)


def test_a_file_that_shrinks_after_it_was_checked_is_named(qwen3):
    weights = read_source(qwen3).weights
    (qwen3 / "model.safetensors").write_bytes(b"")
    with pytest.raises(GradgateError, match="cut short"):
        weights[UP]


def test_shards_must_be_there_and_must_not_overlap(sharded):
    edit_tensors(sharded / SHARD, {EMBEDDING: WEIGHTS[EMBEDDING]})
    with pytest.raises(GradgateError, match=f"holds {EMBEDDING} twice"):
        read_source(sharded)
    (sharded / SHARD).unlink()
    with pytest.raises(GradgateError, match=f"lacks the shard {SHARD}"):
        read_source(sharded)


@pytest.mark.parametrize("place", [f"../{SHARD}", f"a/../../{SHARD}", "absolute"])
def test_an_index_cannot_name_a_file_outside_its_folder(sharded, place):
    moved = (sharded / SHARD).rename(sharded.parent / SHARD)
    text = (sharded / INDEX).read_text()
    (sharded / INDEX).write_text(text.replace(SHARD, place.replace("absolute", str(moved))))
    with pytest.raises(GradgateError, match="outside its folder"):
        read_source(sharded)


@pytest.mark.parametrize(
    ("places", "cause"),
    [(..., "lacks weight_map"), ([], "must be an object"), ({UP: 1}, "must be a string, not 1")],
)
def test_a_malformed_index_is_named(sharded, places, cause):
    edit_json(sharded / INDEX, weight_map=places)
    with pytest.raises(GradgateError, match=cause):
        read_source(sharded)


def test_pickled_weights_are_refused_with_a_remedy(qwen3):
    (qwen3 / "model.safetensors").rename(qwen3 / "pytorch_model.bin")
    with pytest.raises(GradgateError, match=r"only pickled weights .* convert them to safetensors"):
        read_source(qwen3)
    (qwen3 / "pytorch_model.bin").unlink()
    with pytest.raises(GradgateError, match="holds no weights"):
        read_source(qwen3)


def test_a_vast_number_of_layers_is_refused_at_once(qwen3):
    edit_json(qwen3 / "config.json", num_hidden_layers=2**31 - 1)
    with pytest.raises(GradgateError, match="there are only 25 tensors"):
        read_source(qwen3)


def test_one_file_of_a_model_points_to_its_folder(qwen3):
    with pytest.raises(GradgateError, match="give its folder"):
        read_source(qwen3 / "model.safetensors")


@pytest.mark.parametrize("setting", [{"chunk": 4}, {"top_k": 0}])
def test_a_transformer_has_no_sparse_attention(qwen3, setting):
    with pytest.raises(GradgateError, match="so qwen3 takes neither"):
        gradgate.load(qwen3, backend="cpu", **setting)


@pytest.mark.parametrize("case", ["llama", "qwen2", "qwen3", "qwen3-lora", "qwen3-qlora"])
def test_real_folders_give_the_reference_results(vectors, case):
    about = json.loads((vectors / case / "case.json").read_text())
    expected = load_file(vectors / case / "expected.safetensors")
    model = gradgate.load(
        vectors / case / about["model"],
        adapter=vectors / case / about["adapter"] if "lora" in case else None,
        quantize="nf4" if "qlora" in case else None,
        backend="cpu",
        precision="strict",
    )
    result = model.loss_and_grads(expected["input_ids"], expected["targets"])
    found = {f"grad.{name}": grad for name, grad in result.grads.items()}
    found |= {"loss": result.loss, "logits": model.logits(expected["input_ids"])}
    assert found.keys() == expected.keys() - {"input_ids", "targets"}
    for name, tensor in found.items():
        error = np.abs(tensor - expected[name]).max() / np.abs(expected[name]).max()
        assert error < about["tolerance"], name
