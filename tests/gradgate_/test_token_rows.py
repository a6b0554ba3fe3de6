"""The rows of tokens that a model has not learnt are trained beside its adapter."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gradgate
from gradgate import GradgateError
from gradgate.models import read_source
from gradgate.oracle.spec.lora import Lora
from gradgate.oracle.spec.parameters import token_rows
from tests.gradgate_.chats import write_rows
from tests.gradgate_.exports import export, logits, random_adapter, trained_on_chats
from tests.gradgate_.models import (
    CHATML,
    EMBEDDING,
    LLAMA,
    QWEN3,
    RWKV7,
    byte_tokenizer,
    edit_json,
    random_weights,
    write_base_model,
    write_model,
)
from tests.gradgate_.runs import outcome
from tests.gradgate_.torch_files import write_pth
from tests.oracle_.samples import error

END_OF_TEXT, START, END = 256, 257, 258
IDS = [START, *b"user\n1", END, 10, START]


def tuned(folder, base, *flags):
    return trained_on_chats(folder, "--model", base, "--lora-rank", 2, *flags)


def tokens_of(run):
    return read_source(run).config.lora.tokens


def values(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("config", [LLAMA, QWEN3], ids=["tied", "untied"])
def test_a_base_models_markers_are_trained_saved_and_merged(tmp_path, config):
    run = tuned(tmp_path, write_base_model(tmp_path / "base", config))
    source, before = read_source(run), random_weights(config)
    assert source.config.lora.tokens == (START, END)
    merged = read_source(out := export(run, tmp_path / "out"))
    for matrix, rows in token_rows(source.config).items():
        moved = np.abs(source.weights[rows] - before[matrix][[START, END]]).max()
        rates = 1e-2 * (1 + 0.55 + 0.1)  # of the three steps; the head's size is 15 × 0.02
        assert moved == pytest.approx(rates * (15 if matrix == config.head else 1), rel=0.03)
        changed = (merged.weights[matrix] != before[matrix]).any(axis=1)
        assert np.flatnonzero(changed).tolist() == [START, END]
    assert np.array_equal(logits(run / "adapter", IDS), logits(run, IDS))
    assert error(logits(out, IDS), logits(run, IDS)) < 1e-6
    with pytest.raises(GradgateError, match="no place for this adapter's token rows"):
        export(run, tmp_path / "a.json")


def test_a_chat_model_gets_a_plain_adapter_unless_asked(tmp_path, qwen3):
    run = tuned(tmp_path, qwen3)
    assert "trainable_token_indices" not in values(run / "adapter/adapter_config.json")
    (other := tmp_path / "other").mkdir()
    assert tokens_of(tuned(other, qwen3, "--train-tokens")) == (START, END)


def test_they_can_be_left_alone_and_added_by_a_later_run(tmp_path):
    base = write_base_model(tmp_path / "base")
    first = tuned(tmp_path, base, "--no-train-tokens")
    assert tokens_of(first) == ()
    adapter = random_adapter(tmp_path / "adapter", QWEN3, base, Lora(2, tokens=(END, 5)))
    (other := tmp_path / "other").mkdir()
    later = tuned(other, adapter, "--lr", 0)
    assert tokens_of(later) == (END, 5, START)
    assert error(logits(later, IDS), logits(adapter, IDS)) < 1e-6


@pytest.mark.parametrize("scale", [1.5, 0], ids=["twin", "zero"])
def test_the_head_gives_away_a_marker_that_a_config_only_claims(tmp_path, scale):
    weights = random_weights(QWEN3)
    weights[QWEN3.head][END] = scale * weights[QWEN3.head][263]
    assert tokens_of(tuned(tmp_path, write_model(tmp_path / "base", weights=weights))) == (END,)


def test_pieces_of_the_vocabulary_that_are_listed_as_added_are_no_markers(tmp_path):
    """Gemma lists its line breaks so. Qwen's <think> is not special either, but is no piece."""
    weights, values = random_weights(QWEN3), byte_tokenizer()
    weights[QWEN3.head][ord("?")] = 0
    plain = {"+": ord("+"), "2": ord("2"), "?": ord("?"), "user": END + 1}
    first = values["added_tokens"][0] | {"special": False}
    values["added_tokens"] += [first | {"content": text, "id": n} for text, n in plain.items()]
    base = write_base_model(tmp_path / "base", weights=weights)
    (base / "tokenizer.json").write_text(json.dumps(values))
    assert tokens_of(tuned(tmp_path, base)) == (ord("?"), START, END, END + 1)


def test_rwkv_has_them_too(tmp_path):
    base = write_pth(tmp_path / "base.pth", random_weights(replace(RWKV7, vocab_size=264)))
    (tokenizer := tmp_path / "tokenizer.json").write_text(json.dumps(byte_tokenizer()))
    (template := tmp_path / "chatml.jinja").write_text(CHATML)
    run = tuned(tmp_path, base, "--tokenizer", tokenizer, "--chat-template", template)
    assert tokens_of(run) == (START, END)
    for other in (run / "adapter", export(run, tmp_path / "a.pth")):
        assert error(logits(other, IDS), logits(run, IDS)) < 1e-6


@pytest.mark.slow
def test_the_kernels_train_them_and_resume_to_the_same_bits(cli, tmp_path):
    base = write_base_model(tmp_path / "base", LLAMA)
    run = tuned(tmp_path, base, "--backend", "emulated", "--quantize", "nf4", "--save-every", 2)
    unbroken = outcome(run)
    (run / "step-000003.h5").unlink()
    assert cli("train", "--resume", "--out", run).status == 0
    assert outcome(run) == unbroken

    model = gradgate.load(run, backend="emulated", precision="strict")
    assert error(model.logits([IDS])[0], logits(run, IDS)) < 1e-5
    assert np.array_equal(model.weights()[EMBEDDING], random_weights(LLAMA)[EMBEDDING])


@pytest.mark.parametrize(
    ("indices", "cause"),
    [
        ([1, 2], "the same rows of the embedding and the head"),
        ({"embed_tokens": [1, 2], "lm_head": [2, 1]}, "the same rows of the embedding and"),
        ({"embed_tokens": [1, 1], "lm_head": [1, 1]}, "two rows for one token"),
        ({"embed_tokens": [1, 265], "lm_head": [1, 265]}, "row for token 265"),
        ("all", "must list the ids of tokens"),
    ],
)
def test_other_kinds_of_token_rows_are_refused(tmp_path, qwen3, indices, cause):
    adapter = random_adapter(tmp_path / "adapter", QWEN3, qwen3, Lora(2, tokens=(1, 2)))
    edit_json(adapter / "adapter_config.json", trainable_token_indices=indices)
    with pytest.raises(GradgateError, match=cause):
        read_source(adapter)


@pytest.mark.parametrize("rank", [0, 2])
def test_exports_end_a_reply_at_the_marker_that_the_run_has_learnt(tmp_path, rank):
    run = tuned(tmp_path, write_base_model(tmp_path / "base"), "--lora-rank", rank)
    merged = export(run, tmp_path / "out")
    assert values(merged / "config.json")["eos_token_id"] == [END, END_OF_TEXT]
    for folder in (merged, *run.glob("adapter")):
        assert values(folder / "generation_config.json")["eos_token_id"] == [END, END_OF_TEXT]
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            assert values(folder / name)["eos_token"] == "<|im_end|>"
        assert values(folder / "tokenizer.json") == byte_tokenizer()
        assert (folder / "chat_template.jinja").read_text() == CHATML


def test_a_run_on_text_keeps_the_end_of_text(train, tmp_path):
    write_rows(Path("texts.jsonl"), {"text": "One."}, {"text": "Two."})
    train("--model", write_base_model(tmp_path / "base"), "--data", "texts.jsonl", "--lora-rank", 2)
    assert tokens_of("run") == ()
    assert values(Path("run/adapter/tokenizer_config.json"))["eos_token"] == "<|endoftext|>"


def test_a_world_models_folder_names_its_end_token(train, cli):
    train("--preset", "llama-tiny", "--tokenizer", "world", "--steps", 1)
    assert cli("export", "--model", "run", "--out", "out").status == 0
    for name in ("config.json", "generation_config.json"):
        assert values(Path("out", name))["eos_token_id"] == 0


def test_a_world_model_that_was_trained_on_text_does_not_become_a_chat_model(train, cli):
    train("--preset", "llama-tiny", "--tokenizer", "world", "--steps", 1, "--out", "first")
    train("--model", "first", "--lora-rank", 2, "--steps", 1)
    assert cli("export", "--model", "run", "--out", "out").status == 0
    flags = "--prompt", "the cat", "--tokens", 1, "--tokenizer", "world", "--backend", "cpu"
    for model in ("run", "run/adapter", "out"):
        assert cli("generate", "--model", model, *flags).out.startswith("the cat")


def test_a_resume_that_asks_for_other_rows_is_refused(cli, tmp_path):
    run = tuned(tmp_path, write_base_model(tmp_path / "base"))
    refused = cli("train", "--resume", "--out", run, "--no-train-tokens")
    assert f"tokens was [{START}, {END}] and is []" in refused.err
    assert cli("train", "--resume", "--out", run, "--train-tokens").status == 0
