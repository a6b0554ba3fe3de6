"""An adapter goes onto the model that it was trained on, once, and does not lose it."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from gradgate import GradgateError
from gradgate.models import read_source
from gradgate.oracle.spec.parameters import parameter_table
from tests.gradgate_.bitsandbytes_files import MATRICES, write_in_4_bits
from tests.gradgate_.exports import export, logits, random_adapter, trained_on_chats
from tests.gradgate_.models import (
    QWEN3,
    RWKV7,
    edit_json,
    edit_tensors,
    random_weights,
    write_model,
)
from tests.gradgate_.runs import outcome
from tests.gradgate_.torch_files import write_pth
from tests.oracle_.samples import error

IDS = list(b"the cat")


def changed(weights, name):
    tensor = weights[name].copy()
    tensor.flat[-1] += 0.5
    return weights | {name: tensor}


@pytest.fixture
def run(tmp_path, qwen3):
    return trained_on_chats(tmp_path, "--model", qwen3, "--lora-rank", 2)


def test_one_changed_weight_in_any_tensor_is_another_base(tmp_path, run):
    for name in parameter_table(QWEN3):
        other = write_model(tmp_path / "other", weights=changed(random_weights(QWEN3), name))
        for adapter in (run, run / "adapter", run / "step-000003.h5"):
            with pytest.raises(GradgateError, match=r"another model than .*--allow-other-base"):
                read_source(other, adapter=adapter)
    assert read_source(other, adapter=run, allow_other_base=True).config == read_source(run).config


def test_a_base_that_changed_in_place_is_refused(qwen3, run):
    name = "model.layers.0.mlp.up_proj.weight"
    edit_tensors(qwen3 / "model.safetensors", changed(random_weights(QWEN3), name))
    for source in (run, run / "adapter"):
        with pytest.raises(GradgateError, match="is no longer the model that"):
            read_source(source)


def test_a_copy_in_other_shards_or_a_narrower_type_is_the_same_base(tmp_path, run):
    sharded = write_model(tmp_path / "a", shards=3)
    assert np.array_equal(logits(sharded, IDS, adapter=run), logits(run, IDS))
    narrow = write_model(tmp_path / "b", dtype=bfloat16)
    assert read_source(narrow, adapter=run).config == read_source(run).config


@pytest.mark.parametrize(
    "command",
    [
        "train --data chats.jsonl --out again --steps 1 --backend cpu",
        "eval --data chats.jsonl --backend cpu",
        "generate --prompt a --tokens 1 --backend cpu",
        "export --out out",
        "plan --card 8",
    ],
)
def test_every_command_asks_whether_another_base_is_meant(cli, tmp_path, run, command):
    flags = *command.split(), "--model", export(run, tmp_path / "merged"), "--adapter", run
    refused = cli(*flags)
    assert (refused.status, "--allow-other-base" in refused.err) == (2, True)
    assert cli(*flags, "--allow-other-base").status == 0


@pytest.mark.parametrize(
    ("named", "fits"),
    [
        ("Owner/Qwen3", True),
        ("/gone/qwen3", True),
        ("/gone/models--owner--qwen3/snapshots/abc", True),
        (r"D:\models\Qwen3", True),
        (r"C:\hub\models--owner--qwen3\snapshots\abc", True),
        ("empty/qwen3", True),
        (f"/{'long' * 99}/qwen3", True),
        (None, True),
        ("owner/qwen3-base", False),
        ("copy", True),
        ("other/qwen3", False),
    ],
)
def test_another_tools_adapter_is_held_to_the_base_that_it_names(cli, qwen3, named, fits):
    shutil.copytree(qwen3, "copy")
    Path("empty/qwen3").mkdir(parents=True)
    write_model(Path("other/qwen3"), weights=changed(random_weights(QWEN3), QWEN3.head))
    adapter = random_adapter(Path("adapter"), QWEN3, qwen3)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=named)
    done = cli("export", "--model", qwen3, "--adapter", adapter, "--out", "out")
    assert (done.status == 0, "trained on another model" in done.err) == (fits, not fits)


def test_an_exported_state_knows_its_base_and_its_quantisation(tmp_path):
    base = write_pth(tmp_path / "a.pth", weights := random_weights(RWKV7))
    run = trained_on_chats(tmp_path, "--model", base, "--train-only", "state", "--quantize", "nf4")
    state = export(run, tmp_path / "state.pth")
    assert error(logits(base, IDS, adapter=state), logits(run, IDS)) < 1e-6
    with pytest.raises(GradgateError, match="trained on another model"):
        read_source(write_pth(tmp_path / "b.pth", changed(weights, "emb.weight")), adapter=state)


@pytest.mark.parametrize("ours", [True, False])
def test_weights_beside_their_adapter_get_it_once(tmp_path, qwen3, run, ours):
    adapter = run / "adapter" if ours else random_adapter(tmp_path / "adapter", QWEN3, qwen3)
    expected = logits(adapter, IDS)
    merged, unmerged = export(adapter, tmp_path / "merged"), write_model(tmp_path / "unmerged")
    for folder in (merged, unmerged, qwen3):
        for file in adapter.glob("adapter_*"):
            shutil.copy(file, folder)
        assert error(logits(folder, IDS), expected) < 1e-6

    shutil.rmtree(qwen3)
    with pytest.raises(GradgateError, match="may be merged into them already"):
        read_source(merged)
    if ours:
        assert error(logits(unmerged, IDS), expected) < 1e-6


def test_so_does_a_dense_merge_onto_a_base_in_4_bits(tmp_path):
    base = write_in_4_bits(tmp_path / "base", MATRICES, double=False)
    run = trained_on_chats(tmp_path, "--model", base, "--lora-rank", 2)
    merged = export(run, tmp_path / "merged")
    with pytest.raises(GradgateError, match="trained on another model"):
        read_source(merged, adapter=run)
    for file in run.glob("adapter/adapter_*"):
        shutil.copy(file, merged)
    assert error(logits(merged, IDS), logits(run, IDS)) < 1e-6


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize("flags", [("--lora-rank", 2), ("--train-only", "state")])
def test_a_run_keeps_a_base_that_is_another_runs_checkpoint(train, monkeypatch, flags, links):
    def refuse(*_):
        raise OSError("Invalid cross-device link")

    train("--out", "first")
    if not links:
        monkeypatch.setattr("os.link", refuse)
    done = train("--model", "first", "--save-every", 1, *flags)
    assert (done.status, done.err) == (0, "")
    expected, steps = logits("run", IDS), outcome()[1]

    shutil.rmtree("first")
    Path("run/step-000002.h5").unlink()
    assert train("--resume").status == 0
    Path("run").rename("moved")
    assert outcome("moved")[1] == steps
    for source in ("moved", *Path("moved").glob("adapter")):
        assert np.array_equal(logits(source, IDS), expected)


def test_a_large_models_digest_is_cached_until_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("gradgate.models.digest._SMALLEST_CACHED", 0)
    base = write_model(tmp_path / "base")
    first = read_source(base).digest
    assert first.text == replace(first, weights={}).text
    write_model(base, weights=changed(random_weights(QWEN3), QWEN3.head))
    assert read_source(base).base_digest != first.text


def test_an_adapters_tokenizer_is_not_also_among_the_other_files(qwen3, run):
    for adapter in (run, run / "adapter"):
        source = read_source(qwen3, adapter=adapter)
        assert source.tokenizer == (qwen3 / "tokenizer.json").read_text()
        assert "tokenizer.json" not in source.model_files
