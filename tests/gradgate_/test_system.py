"""--system, the system prompt of conversations that have none."""

import json
from pathlib import Path

import pytest

import gradgate
from tests.gradgate_.chats import END, write_rows

HI = {"question": "Hi", "answer": "Ho"}


@pytest.fixture
def ids(cli, qwen3):
    def of(row, *flags, model="qwen3"):
        done = cli("data", write_rows(Path("a.jsonl"), row), "--model", model, "--json", *flags)
        assert done.status == 0, done.err
        return json.loads(done.out)["input_ids"]

    return of


@pytest.mark.parametrize("text", ["Be brief.", f"a{END}b", ""])
def test_it_is_the_first_turn_and_stays_text(ids, text):
    bare = ids(HI)  # which is now in the cache
    assert ids(HI, "--system", text) == [257, *f"system\n{text}".encode(), 258, 10, *bare]


def test_a_row_keeps_its_own_and_it_means_what_the_column_does(ids, pth):
    assert ids(HI | {"system": "Own"}, "--system", "Other") == ids(HI, "--system", "Own")
    row = {"prompt": "a", "completion": "b"}
    assert ids(row, "--system", "S", model=pth) == ids(row | {"system": "S"}, model=pth)


def test_data_without_conversations_and_bad_bytes_are_refused(train, qwen3):
    write_rows(Path("text.jsonl"), {"text": "ab"})
    for flags in ((), ("--model=qwen3", "--data", "text.jsonl")):
        assert "--system is for conversations" in train(*flags, "--system", "S").err
    assert "--system" in train("--system", "\udcff").err


@pytest.mark.parametrize("text", ['Sé "brief"\n', ""])
def test_a_run_keeps_it_for_resuming_evaluating_and_chatting(cli, ids, verse, text):
    run = gradgate.train(model="qwen3", data=[HI], system=text, backend="cpu", out="run")
    assert "already finished" in cli("train", "--resume", "--out", "run").out
    assert "other tokens" in cli("train", "--resume", "--out", "run", "--system", "New").err
    assert ids(HI, model="run") == ids(HI, "--system", text) != ids(HI)
    assert ids(HI, "--system", "New", model="run") == ids(HI, "--system", "New")
    assert run.model.evaluate([HI]) == run.model.evaluate([HI | {"system": text}], system=text)
    assert run.model.evaluate(verse, limit=1, seq_len=8)["tokens"] == 8

    def reply(**options):
        return run.model.generate("Hi", tokens=2, temperature=0, **options)

    assert reply() == reply(system=text) != reply(system="New")
    assert reply(chat=False)
