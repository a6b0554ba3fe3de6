"""RWKV's `.pth` files: whole models and learnt states."""

import json
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

import gradgate
from gradgate import GradgateError
from gradgate.formats.rwkv.pth import read_pth
from gradgate.models import read_source
from tests.gradgate_.allocations import peak_of
from tests.gradgate_.exports import export, logits, random_adapter, random_state, trained_on_chats
from tests.gradgate_.models import RWKV7, RWKVX, byte_tokenizer, random_weights
from tests.gradgate_.torch_files import write_pth
from tests.oracle_.samples import error

IDS = list(b"the cat sat")
STATES = ["blocks.0.att.time_state", "blocks.1.att.time_state"]


@pytest.fixture
def rwkv7(tmp_path):
    return write_pth(tmp_path / "rwkv7.pth", random_weights(RWKV7))


@pytest.mark.parametrize("kind", [None, "nf4"])
@pytest.mark.parametrize("config", [RWKV7, RWKVX], ids=["rwkv7", "rwkvx"])
def test_a_merged_model_gives_the_logits_of_training(tmp_path, config, kind):
    base = write_pth(tmp_path / "base.pth", random_weights(config))
    adapter = random_adapter(tmp_path / "adapter", config, base, quantize=kind)
    out = export(adapter, tmp_path / "out.pth")
    assert error(logits(out, IDS), logits(adapter, IDS)) < 1e-6
    assert error(logits(out, IDS), logits(base, IDS, quantize=kind)) > 1e-2


@pytest.mark.parametrize("case", ["rwkv7", "rwkvx-dense"])
def test_it_has_the_names_and_shapes_that_the_official_trainers_save(vectors, tmp_path, case):
    """So their strict `load_state_dict` takes it, whether or not its source had block 0's v's."""
    official = read_pth(vectors / case / "model.pth")
    assert "blocks.0.att.v1" in official.shapes or case == "rwkvx-dense"
    weights = {n: w for n, w in official.weights.items() if not n.startswith("blocks.0.att.v")}
    weights |= {n: w for n, w in official.weights.items() if n.endswith("value.weight")}
    if case == "rwkvx-dense":
        weights["rwkv.blocks.0.att.v0"] = weights["rwkv.blocks.1.att.v0"]
    out = export(write_pth(tmp_path / "other.pth", weights), tmp_path / "a.pth")
    assert read_pth(out).shapes == official.shapes

    same = read_pth(export(vectors / case / "model.pth", tmp_path / "b.pth"))
    assert same.dtypes == official.dtypes
    np.testing.assert_equal(dict(same.weights), dict(official.weights))


@pytest.mark.filterwarnings("ignore:.*will not run")
def test_blocks_that_never_run_are_kept_beside_a_merged_adapter(tmp_path):
    weights = random_weights(replace(RWKVX, rwkv_blocks=3, attention_blocks=3))
    weights = {name: w for name, w in weights.items() if not name.startswith("moba.2.")}
    base = write_pth(tmp_path / "base.pth", weights)
    adapter = random_adapter(tmp_path / "adapter", read_source(base).config, base)
    out = read_pth(export(adapter, tmp_path / "out.pth")).weights
    assert out.keys() == weights.keys()
    assert np.array_equal(out[idle := "rwkv.blocks.2.ffn.key.weight"], weights[idle])


def test_a_preset_is_bfloat16_and_its_sparse_attention_goes_with_it(cli, tmp_path):
    run = trained_on_chats(tmp_path, "--preset", "rwkvx-tiny")
    done = cli("export", "--model", run, "--out", "a.pth")
    assert ("chunks of 16 and moba_topk 3" in done.out, done.err) == (True, "")
    assert read_source("a.pth").config == read_source(run).config
    stored = read_pth(tmp_path / "a.pth")
    assert set(stored.dtypes.values()) == {"bfloat16"}
    expected = {n: w.astype(bfloat16).astype("f4") for n, w in read_source(run).weights.items()}
    np.testing.assert_equal(dict(stored.weights), expected)


def test_dense_attention_and_the_tokenizer_go_with_it_too(tmp_path):
    base = write_pth(tmp_path / "base.pth", random_weights(replace(RWKVX, vocab_size=300)))
    (words := tmp_path / "tokenizer.json").write_text(json.dumps(byte_tokenizer()))
    run = trained_on_chats(tmp_path, "--model", base, "--top-k", 0, "--tokenizer", words)
    source = read_source(export(run, tmp_path / "a.pth"))
    assert (source.config.top_k, source.tokenizer) == (0, words.read_text())
    assert source.model_files == read_source(run).model_files != {}


def test_the_model_is_never_whole_in_memory(tmp_path):
    config = replace(RWKV7, width=256, ffn_width=1024, rwkv_blocks=12)
    base = write_pth(tmp_path / "base.pth", random_weights(config))
    assert peak_of(lambda: export(base, tmp_path / "out.pth")) < base.stat().st_size / 5


def test_a_file_that_is_replaced_after_it_was_opened_still_gives_its_own_weights(tmp_path, rwkv7):
    source = read_source(rwkv7)
    write_pth(tmp_path / "other.pth", random_weights(RWKVX)).replace(rwkv7)
    np.testing.assert_equal(dict(source.weights), random_weights(RWKV7))


def test_a_tuned_state_is_exported_alone_and_works_as_an_adapter(cli, tmp_path, rwkv7):
    run = trained_on_chats(tmp_path, "--model", rwkv7, "--train-only", "state")
    assert "a state for" in cli("export", "--model", run, "--out", "state.pth").out
    assert read_pth(tmp_path / "state.pth").shapes == dict.fromkeys(STATES, (1, 64, 64))
    expected = logits(run, IDS)
    assert error(logits(rwkv7, IDS), expected) > 1e-3
    moved = rwkv7.rename("moved.pth")
    for adapter in ("state.pth", run, next(run.glob("step-*.h5"))):
        assert np.array_equal(logits(moved, IDS, adapter=adapter), expected)
    model = gradgate.load(moved, "state.pth", backend="cpu")
    assert list(model.loss_and_grads([IDS], [IDS]).grads) == STATES


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (
            "--model rwkv7.pth --adapter state.pth --out a.gguf",
            "gguf cannot hold this model's learnt",
        ),
        ("--model rwkv7.pth --adapter state.pth --out a --format peft", "peft cannot hold"),
        ("--model rwkv7.pth --adapter state.pth --out a.pth --merge-onto nf4", "is not merged"),
        ("--model lora --adapter state.pth --out a.pth", "not both"),
        ("--model state.pth --out a.pth", "holds only a state; give it as the adapter"),
        ("--model model.pth --adapter state.pth --out a.pth", "lacks the tensor rwkv.blocks.0.att"),
        ("--model rwkv7.pth --adapter wide.pth --out a.pth", "has shape (2, 64, 64), but"),
        ("--model rwkv7.pth --adapter model.pth --out a.pth", "is not only a state"),
        ("--model qwen3 --adapter state.pth --out a", "for RWKV, but this model is a transformer"),
        ("--model model.pth --out a.gguf", "llama.cpp does not run RWKV-X"),
        ("--model model.pth --out a", "flash-linear-attention has no RWKV-X"),
        ("--model lora --out a.json", "seven modules are a transformer's"),
    ],
)
def test_what_does_not_fit_is_refused(cli, tmp_path, rwkv7, pth, qwen3, flags, cause):
    random_state(tmp_path / "state.pth", RWKV7)
    random_state(tmp_path / "wide.pth", replace(RWKV7, width=128))
    random_adapter(tmp_path / "lora", RWKV7, rwkv7)
    done = cli("export", *flags.split())
    assert (done.status, list(tmp_path.glob("a*"))) == (2, [])
    assert cause in done.err


def test_a_whole_checkpoint_is_no_adapter(tmp_path, rwkv7):
    with pytest.raises(GradgateError, match="holds a whole model, not an adapter"):
        read_source(rwkv7, adapter=trained_on_chats(tmp_path, "--model", rwkv7))
