import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest

import gradgate
from gradgate import GradgateError
from gradgate.formats.huggingface.adapter import write_adapter
from gradgate.formats.native.checkpoint import Checkpoint, write_checkpoint
from gradgate.models import read_source
from gradgate.oracle.spec.lora import Lora
from gradgate.oracle.spec.optimizers import OptimizerState
from gradgate.oracle.spec.parameters import trainable_table
from gradgate.oracle.spec.rope import Rope
from tests.gradgate_.models import QWEN3, edit_json, edit_tensors, random_weights

QLORA = replace(QWEN3, lora=Lora(rank=2, targets=("q", "up")), quantize="nf4-double")
UP = "model.layers.0.mlp.up_proj.weight"


def save(run, source, config):
    """As the trainer does."""
    trained = trainable_table(config)
    weights = {name: w for name, w in random_weights(config).items() if name in trained}
    kept = source.model_files, source.base, source.base_digest
    run.mkdir()
    saved = Checkpoint(config, weights, source.tokenizer, 3, {"seq_len": 24}, *kept)
    write_checkpoint(run / "step-000003.h5", saved, OptimizerState(3, {"m": weights, "v": weights}))
    if config.lora:
        write_adapter(run / "adapter", config, weights, source.base)
    return run


@pytest.fixture
def full(tmp_path, qwen3):
    return save(tmp_path / "full", read_source(qwen3), QWEN3)


@pytest.fixture
def qlora(tmp_path, qwen3):
    return save(tmp_path / "qlora", read_source(qwen3), QLORA)


def test_a_whole_model_needs_nothing_else(tmp_path, qwen3):
    config = replace(QWEN3, rope=Rope(5e5, "yarn", 4.0, 64, truncate=False))
    original = read_source(qwen3)
    run = save(tmp_path / "run", original, config)
    shutil.rmtree(qwen3)
    source = read_source(run)
    assert (source.config, source.seq_len) == (config, 24)
    assert (source.tokenizer, source.model_files) == (original.tokenizer, original.model_files)
    np.testing.assert_equal(dict(source.weights), random_weights(config))


def test_a_lora_run_stores_the_adapter_and_loads_with_its_base(qlora, qwen3):
    with h5py.File(qlora / "step-000003.h5") as file:
        assert file["weights"].keys() == trainable_table(QLORA).keys()
    source = read_source(qlora)
    assert (source.config, source.base) == (QLORA, str(qwen3))
    np.testing.assert_equal(dict(source.weights), random_weights(QLORA))
    from_run = gradgate.load(qlora, backend="cpu")
    from_parts = gradgate.load(qwen3, qlora, "nf4-double", backend="cpu")
    np.testing.assert_array_equal(from_run.logits([[1, 2]]), from_parts.logits([[1, 2]]))


def test_a_checkpoint_can_be_the_base_of_an_adapter(tmp_path, full):
    run = save(tmp_path / "run", read_source(full), QLORA)
    for source in (read_source(run), read_source(run / "adapter")):
        assert (source.config, source.base) == (QLORA, str(full / "step-000003.h5"))
        np.testing.assert_equal(dict(source.weights), random_weights(QLORA))


def test_a_base_that_moved_is_named_with_a_remedy_that_works(qlora, qwen3):
    moved = qwen3.rename(qwen3.with_name("moved"))
    saved = qlora / "step-000003.h5"
    with pytest.raises(GradgateError, match=f"{qwen3}, which is not there; .* {saved} as"):
        read_source(qlora)
    assert read_source(moved, adapter=saved, quantize="nf4-double").config == QLORA


@pytest.mark.parametrize("change", ["config", "weights"])
def test_a_base_that_became_another_model_is_refused(qlora, qwen3, change):
    if change == "config":
        edit_json(qwen3 / "config.json", rope_theta=5e5)
    else:
        edit_tensors(qwen3 / "model.safetensors", {"model.norm.weight": np.ones(32, np.float32)})
    with pytest.raises(GradgateError, match="is no longer the model that"):
        read_source(qlora)


def test_a_checkpoint_cannot_be_its_own_base(tmp_path, qwen3):
    itself = replace(read_source(qwen3), base=str(tmp_path / "run"))
    with pytest.raises(GradgateError, match="holds only an adapter"):
        read_source(save(tmp_path / "run", itself, QLORA))


def test_a_tensor_is_read_and_checked_when_it_is_asked_for(full):
    path = full / "step-000003.h5"
    raw = bytearray(path.read_bytes())
    raw[raw.index(random_weights(QWEN3)[UP].tobytes())] ^= 1
    path.write_bytes(raw)
    weights = read_source(full).weights
    with pytest.raises(GradgateError, match="truncated or damaged"):
        weights[UP]
    path.write_bytes(raw[:-1])
    with pytest.raises(GradgateError, match="was replaced"):
        weights["lm_head.weight"]


def test_a_missing_tensor_is_named(full):
    with h5py.File(full / "step-000003.h5", "a") as file:
        del file["weights"][UP]
    with pytest.raises(GradgateError, match=f"lacks the tensor {UP}"):
        read_source(full)
