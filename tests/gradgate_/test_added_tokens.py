"""`--add-tokens` and `--train-embeddings`."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gradgate
from gradgate import GradgateError
from gradgate.data.chat.chat import chat_for
from gradgate.models import read_source
from gradgate.oracle.spec.lora import Lora
from gradgate.tokenization.tokenizer import tokenizer_for
from tests.gradgate_.chats import messages, write_rows
from tests.gradgate_.exports import export, logits, random_adapter
from tests.gradgate_.models import (
    LLAMA,
    QWEN3,
    RWKV7,
    edit_json,
    edit_tensors,
    random_weights,
    write_base_model,
    write_model,
)
from tests.gradgate_.runs import outcome
from tests.gradgate_.torch_files import write_pth
from tests.oracle_.samples import error

CHATS = [{"messages": messages("user", f"<ask>{n}", "assistant", "<a,b>")} for n in range(4)]
NEW = ["<ask>", "<a,b>"]
FIRST = 259  # after the bytes and three special tokens
WAYS = {"whole": {}, "rows": {"lora_rank": 2}, "ends": {"lora_rank": 2, "train_embeddings": True}}


@pytest.fixture(autouse=True)
def in_tmp_path(cli):
    pass


def tuned(base, out="run", **options):
    usual = {"data": CHATS, "add_tokens": NEW, "steps": 3, "lr": 0.01, "schedule": "constant"}
    return gradgate.train(model=base, out=out, backend="cpu", **usual | options).folder


def small_base(config, spare=0):
    return write_base_model(Path("base").resolve(), replace(config, vocab_size=FIRST + spare))


def prompt(model, text):
    source = read_source(model)
    return chat_for(source, tokenizer_for(source, None)).prompt(messages("user", text))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("config", "spare"), [(LLAMA, 0), (QWEN3, 1), (QWEN3, 5)])
def test_new_tokens_are_trained_saved_and_exported(config, spare, way):
    base, new = small_base(config, spare), [FIRST, FIRST + 1]
    before, run = read_source(base), tuned(base, **WAYS[way])
    merged = read_source(out := export(run, Path("out")))
    assert (merged.config.vocab_size, merged.config.tied) == (FIRST + max(spare, 2), config.tied)
    for name in (config.embedding, config.head):
        old, now = np.asarray(before.weights[name]), merged.weights[name]
        started = np.array([old[list(text.encode())].mean(axis=0) for text in NEW])
        assert 1e-3 < np.abs(now[new] - started).max() < 0.5 * np.abs(old).max()
        if way == "rows":
            assert np.array_equal(now[:256], old[:256])
        else:
            assert np.abs(now[ord("1")] - old[ord("1")]).max() > 1e-3

    ids = prompt(run, "1<ask><a,b>")
    assert [token for token in ids if token >= FIRST] == new
    expected = logits(run, ids)
    others = [(out, {})] + [(run / "adapter", {}), (base, {"adapter": run})] * (way != "whole")
    for model, options in others:
        assert prompt(model, "1<ask><a,b>") == ids or options
        assert error(logits(model, ids, **options), expected) < 1e-5


@pytest.mark.parametrize("way", WAYS)
def test_it_resumes_exactly(cli, way):
    base = small_base(QWEN3)
    tuned(base, "whole", **WAYS[way]), tuned(base, steps=1, **WAYS[way])
    assert "other tokens" in cli("train", "--resume", "--out", "run", "--add-tokens", "<ask>").err
    if way == "whole":
        shutil.rmtree(base)
    assert not cli("train", "--resume", "--out", "run", "--steps", 3).status
    assert outcome() == outcome("whole")


def test_a_model_learns_to_write_a_new_token():
    run = tuned(small_base(LLAMA), steps=60, lora_rank=2, lr=0.02)
    [reply] = gradgate.load(run).generate([messages("user", "<ask>1")], tokens=9, temperature=0)
    assert (reply.text, reply.ids[0], reply.stopped) == ("<a,b>", FIRST + 1, True)


def test_a_templates_markers_are_special_and_other_tokens_are_not():
    """So the new end marker stops a reply, and a user cannot write it."""
    Path("t.jinja").write_text(
        "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<over>{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
    )
    tokens = ["<turn>", "<over>", "content", "<|im_start|>", "<|endoftext|>", "x"]
    run = tuned(small_base(QWEN3), add_tokens=tokens, chat_template="t.jinja", lora_rank=2)
    turn, over, content, start = FIRST, FIRST + 1, FIRST + 2, 257
    said = prompt(run, "<over>content<|im_start|><|endoftext|>")
    typed = [*b"<over>", content, start, *b"<|endoftext|>"]
    assert said == [turn, *b"user\n", *typed, over, turn, *b"assistant\n"]
    assert {*read_source(run).config.lora.tokens} == {turn, over, content, start, 256, ord("x")}
    assert over in json.loads((run / "adapter/generation_config.json").read_text())["eos_token_id"]


def test_a_piece_of_the_vocabulary_is_then_read_inside_words():
    base = small_base(QWEN3, spare=3)
    values = json.loads((base / "tokenizer.json").read_text())
    values["model"] |= {"merges": [["b", "c"], ["a", "b"]]}
    values["model"]["vocab"] |= {x["content"]: x["id"] for x in values["added_tokens"]}
    values["model"]["vocab"] |= {"bc": FIRST, "ab": FIRST + 1}
    (base / "tokenizer.json").write_text(json.dumps(values))
    source = read_source(tuned(base, add_tokens={"ab", "東京"}, lora_rank=2))
    assert tokenizer_for(source, None).encode("abc東京").tolist() == [FIRST + 1, 99, FIRST + 2]


def test_a_preset_and_its_bytes_take_new_tokens(cli):
    Path("a.txt").write_text("<x>é" * 200)
    flags = "--data a.txt --add-tokens <x> --add-tokens <y> --steps 2 --seq-len 8"
    flags += " --backend cpu --out run"
    assert "571 tokens to train on" in cli("train", *flags.split()).out
    source = read_source("run")
    assert source.config.vocab_size == 258
    assert tokenizer_for(source, None).encode("<y>é").tolist() == [257, *"é".encode()]


@pytest.mark.parametrize("count", [2, 7])
def test_rwkv_takes_the_world_vocabularys_spare_ids_first(count):
    config, tokens = replace(RWKV7, vocab_size=65536), [f"<|{n}|>" for n in range(count)]
    base = write_pth(Path("base.pth").resolve(), random_weights(config))
    data = write_rows(Path("a.jsonl"), {"text": "".join(tokens) * 20})
    run = tuned(base, data=data, add_tokens=tokens, lora_rank=2, seq_len=4, steps=1)
    source = read_source(export(run, Path("out.pth"), dtype="float32"))
    ids = tokenizer_for(source, None).encode("".join(tokens)).tolist()
    assert (ids, source.config.vocab_size) == ([*range(65530, 65530 + count)], 65536 + count // 7)
    assert error(logits("out.pth", ids), logits(run, ids)) < 1e-5


def test_tokens_can_be_added_to_an_adapter_that_has_some():
    first = tuned(small_base(QWEN3), "first", lora_rank=2)
    second = tuned(first, add_tokens=["<ask>", "<more>"], lr=0, steps=1)
    assert read_source(second).config.vocab_size == FIRST + 3
    ids = prompt(first, "<ask>")
    assert np.allclose(logits(second, ids)[:, :-1], logits(first, ids))
    with pytest.raises(GradgateError, match="cannot take that one's place"):
        read_source(first, adapter=second)


def test_what_cannot_be_trained_is_refused(cli, pth, tmp_path):
    base = small_base(QWEN3)
    plain = random_adapter(tmp_path / "plain", read_source(base).config, base)
    for options, message in (
        ({"add_tokens": ["<a>", " "]}, "visible text"),
        ({"add_tokens": ["café"]}, "would not write 'café' of add_tokens= back"),
        ({"add_tokens": ["Ü"]}, "would not write 'Ü'"),
        ({"add_tokens": ["><"]}, "could swallow the start of the special token"),
        ({"add_tokens": []}, "at least one value"),
        ({"add_tokens": [1]}, "must be a string"),
        ({"train_embeddings": True}, "goes with an adapter"),
        ({"train_embeddings": True, "adapter": plain}, "export it merged"),
    ):
        with pytest.raises(GradgateError, match=message):
            tuned(base, **options)
    with pytest.raises(GradgateError, match="leaves one of them frozen"):
        tuned(pth, train_only="state")
    with pytest.raises(GradgateError, match="no embedding or head"):
        export(tuned(base, **WAYS["ends"]), Path("out.json"))


def test_an_adapter_that_lacks_a_module_which_it_lists_is_refused(tmp_path):
    adapter = random_adapter(tmp_path / "adapter", QWEN3, write_model(tmp_path / "base"))
    edit_json(adapter / "adapter_config.json", modules_to_save=["lm_head"])
    with pytest.raises(GradgateError, match=r"lacks the tensor lm_head\.weight"):
        read_source(adapter)


def test_so_are_token_rows_outside_the_matrix_that_comes_with_them(tmp_path):
    base = write_model(tmp_path / "base", LLAMA)
    adapter = random_adapter(tmp_path / "adapter", LLAMA, base, Lora(2, tokens=(1, 200)))
    whole = {f"base_model.model.{LLAMA.embedding}": np.zeros((200, LLAMA.width), "f4")}
    edit_tensors(adapter / "adapter_model.safetensors", whole)
    with pytest.raises(GradgateError, match="has no such rows"):
        read_source(adapter)
