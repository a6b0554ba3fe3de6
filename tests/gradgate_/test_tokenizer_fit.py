"""A tokenizer that cannot be a trained model's is refused."""

import json
from dataclasses import replace

import numpy as np
import pytest

from gradgate import GradgateError
from gradgate.models import Source, read_source
from gradgate.tokenization.tokenizer import tokenizer_for
from gradgate.training.presets import PRESETS
from tests.gradgate_.chats import examples_of, write_rows
from tests.gradgate_.models import (
    CHATML,
    QWEN3,
    RWKV7,
    byte_tokenizer,
    write_model,
    write_tokenizer,
)

WORDS = [f"w{n}" for n in range(3000)]


def published(tmp_path, words, vocab_size, **config):
    definition = write_tokenizer(tmp_path / "own.json", words).read_text() if words else None
    model_files = {"config.json": json.dumps(config)}
    return Source(replace(QWEN3, vocab_size=vocab_size), {}, definition, model_files=model_files)


@pytest.mark.parametrize("command", ["data", "eval", "generate", "train", "export"])
def test_every_command_refuses_another_tokenizer_than_the_models_own(cli, qwen3, verse, command):
    other = write_tokenizer(qwen3.parent / "other.json", ["?", *WORDS[:260]])
    flags = {"data": [verse], "generate": ["--prompt", "a"], "export": ["--out", "out"]}
    done = cli(
        command, "--model", qwen3, "--tokenizer", other, *flags.get(command, ["--data", verse])
    )
    assert done.status and "gives other ids than the tokenizer that the model was" in done.err


@pytest.mark.parametrize("choice", ["bytes", "world"])
def test_a_built_in_one_is_refused_for_a_model_with_its_own_or_far_more_tokens(tmp_path, choice):
    with pytest.raises(GradgateError, match="gives other ids"):
        tokenizer_for(published(tmp_path, [f"w{n}" for n in range(66000)], 66048), choice)
    with pytest.raises(GradgateError, match=f"--tokenizer {choice} has only"):
        tokenizer_for(published(tmp_path, None, 151_936), choice)


def test_rwkv_keeps_the_tokenizer_that_it_was_trained_with():
    config, rows = replace(RWKV7, vocab_size=65536), np.full((65536, 1), 0.1)
    for own, choice in ((None, "bytes"), ("world", "bytes"), ("bytes", "world")):
        with pytest.raises(GradgateError, match=f"--tokenizer {choice}"):
            tokenizer_for(Source(config, {"emb.weight": rows}, own), choice)
    rows[256:] = 1e-4  # as a preset that read bytes leaves them
    assert tokenizer_for(Source(config, {"emb.weight": rows}), "bytes").vocab_size == 256
    assert tokenizer_for(Source(config, {}, "bytes"), "bytes").vocab_size == 256


def test_the_same_tokens_in_another_order_are_refused(tmp_path):
    swapped = write_tokenizer(tmp_path / "t.json", [*WORDS[:-2], WORDS[-1], WORDS[-2]])
    with pytest.raises(GradgateError, match="gives other ids"):
        tokenizer_for(published(tmp_path, WORDS, 3072), str(swapped))


@pytest.mark.parametrize(
    ("vocab_size", "config", "cause"),
    [
        (6000, {}, "has only 3,000 tokens"),
        (3072, {"eos_token_id": 3001}, "has no token 3,001"),
        (2999, {}, "vocabulary only 2,999"),
    ],
)
def test_a_stray_tokenizer_in_a_folder_is_refused_and_the_right_one_can_be_given(
    tmp_path, vocab_size, config, cause
):
    source = published(tmp_path, WORDS, vocab_size, **config)
    with pytest.raises(GradgateError, match=cause):
        tokenizer_for(source, None)
    right = write_tokenizer(tmp_path / "t.json", [f"r{n}" for n in range(vocab_size)])
    assert tokenizer_for(source, str(right)).vocab_size == vocab_size


def test_padding_and_tokens_in_spare_rows_are_legal(tmp_path):
    qwen = published(tmp_path, [f"w{n}" for n in range(151_669)], 151_936, eos_token_id=151_645)
    assert tokenizer_for(qwen, None).vocab_size == 151_669

    definition = byte_tokenizer()
    first, *others = definition["added_tokens"]
    more = first | {"id": 259, "content": "<new>"}
    definition["added_tokens"] = [first | {"content": "<renamed>"}, *others, more]
    (tmp_path / "t.json").write_text(json.dumps(definition))
    chosen = tokenizer_for(read_source(write_model(tmp_path / "m")), str(tmp_path / "t.json"))
    assert chosen.encode("a<new>").tolist() == [97, 259]


def test_a_preset_with_spare_rows_trains_and_its_run_and_export_open(cli, train, monkeypatch):
    tiny = PRESETS["llama-tiny"]
    roomy = replace(tiny, config=replace(tiny.config, vocab_size=1024), fixed_vocabulary=True)
    monkeypatch.setitem(PRESETS, "llama-tiny", roomy)
    assert train("--preset", "llama-tiny").status == 0
    assert cli("export", "--model", "run", "--out", "out").status == 0
    for model in ("run", "out"):
        assert cli("generate", "--model", model, "--tokens", 1, "--backend", "cpu").status == 0


def with_one_more(special=True, **config):
    """A model of 259 rows whose tokenizer has a 260th token."""
    definition = byte_tokenizer()
    added = definition["added_tokens"]
    added.append(added[0] | {"id": 259, "content": "<image>", "special": special})
    files = {"config.json": json.dumps({"text_config": {"vocab_size": 259}} | config)}
    return Source(replace(QWEN3, vocab_size=259), {}, json.dumps(definition), model_files=files)


@pytest.mark.filterwarnings("ignore:.*stays text")
def test_a_special_token_beyond_the_embedding_is_never_given_to_the_model(tmp_path):
    own, path = tokenizer_for(with_one_more(), None), tmp_path / "a.jsonl"
    assert own.vocab_size == 259
    row = {"question": "<image>", "answer": "Ho"}
    [(ids, _)] = examples_of(write_rows(path, row), CHATML, own)
    assert b"<image>" in bytes(token for token in ids.tolist() if token < 256)
    for each, template in (({"text": "<image>"}, CHATML), (row, f"<image>{CHATML}")):
        with pytest.raises(GradgateError, match=r"line 1: .*<image>, which is beyond the model's"):
            examples_of(write_rows(path, each), template, own)


@pytest.mark.parametrize("change", [{"special": False}, {"eos_token_id": 259}])
def test_any_other_token_beyond_it_is_refused(change):
    with pytest.raises(GradgateError, match="260 tokens, but the model's vocabulary only 259"):
        tokenizer_for(with_one_more(**change), None)
