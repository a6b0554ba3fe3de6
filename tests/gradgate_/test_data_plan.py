"""Several files at once, what is said about them, and what tells one run's data from another's."""

import gzip
import json
import math
from pathlib import Path

import pytest

from gradgate import TrainConfig
from gradgate.data.chat.chat import TOKEN_AS_TEXT
from gradgate.data.tokens import cutting
from gradgate.training.planning.plan import plan_run
from tests.gradgate_.chats import END, START, messages, write_rows
from tests.gradgate_.models import CHATML
from tests.gradgate_.runs import metrics
from tests.gradgate_.test_binidx import write_binidx

HI, HO = {"question": "Hi", "answer": "Ho"}, {"question": "Ho", "answer": "Hi"}


@pytest.fixture
def files(cli, qwen3, pth):
    Path("texts").mkdir()
    Path("texts/1.txt").write_text("one")
    Path("texts/2.txt.gz").write_bytes(gzip.compress(b"two\n"))
    write_rows(Path("text.jsonl"), {"text": "ab"}, {"text": "c"})
    write_binidx(Path("pair"), [[*b"ab", 0], [*b"c", 0]])
    write_rows(Path("hi.jsonl"), HI)
    write_rows(Path("late.jsonl"), {"text": "ab"}, HI)
    Path("q.csv").write_text("Q,A\nHi,Ho\n")


def shown(cli, arguments):
    done = cli("data", *arguments.split(), "--json")
    assert done.status == 0, done.err
    return [json.loads(line)["input_ids"] for line in done.out.splitlines()]


@pytest.mark.parametrize(
    ("given", "stream"),
    [
        ("texts/1.txt", b"one\n"),
        ("texts", b"one\n\0two\n\0"),
        ("texts/2* pair.bin texts/1.txt text.jsonl", b"two\n\0ab\0c\0one\n\0ab\0c\0"),
        ("pair", b"ab\0c\0"),
    ],
)
def test_texts_and_tokens_join_one_stream_in_the_order_given(cli, files, given, stream):
    assert shown(cli, f"{given} --model model.pth") == [list(stream)]


def test_text_rows_are_examples_beside_conversations_and_a_stream_beside_text(cli, files):
    assert shown(cli, "text.jsonl late.jsonl --model model.pth")[:3] == [
        list(text) for text in (b"ab\0", b"c\0", b"ab\0")
    ]
    assert shown(cli, "text.jsonl pair --model qwen3") == [[*b"ab", 258, *b"c", 258, *b"ab\0c\0"]]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("hi.jsonl texts", "hi.jsonl holds conversations, which cannot join the stream of texts/1"),
        ("pair late.jsonl", "late.jsonl holds conversations, which cannot join the stream of pair"),
        ("texts --columns text=body", "the data has no rows"),
        ("hi.jsonl q.csv", "q.csv"),
    ],
)
def test_what_does_not_go_together_is_one_line(cli, files, given, cause):
    done = cli("data", *given.split(), "--model", "qwen3")
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert cause in done.err


def test_every_command_takes_several_files_and_columns(cli, files):
    Path("r.tsv").write_text("A\tQ\nHey\tHi\n")
    flags = ("--model", "model.pth", "--columns", "question=Q,answer=A")
    assert "2 examples of 24 to 25 tokens; 9 of" in cli("data", "q.csv", "r.tsv", *flags).out
    flags = (*flags, "--backend", "cpu", "--data", "q.csv", "--data", "r.*")
    score = json.loads(cli("eval", *flags, "--json").out)
    Path("held.csv").write_text("Q,A\nHo,Hi\n")
    held = json.loads(cli("eval", *flags[:6], "held.csv", "--json").out)
    cli("train", *flags, "--eval-data", "h*.?sv", "--lr", 0, "--out", "run")
    (step,) = metrics()
    assert (score["rows"], score["tokens"], step["tokens"]) == (2, 9, 9)
    assert (step["loss"], step["held_out_loss"]) == pytest.approx((score["loss"], held["loss"]))


def test_special_tokens_in_the_users_text_are_counted(cli, files, monkeypatch):
    turns = messages("user", f"{START}a{END}", "assistant", END)
    write_rows(Path("b.jsonl"), HI, {"messages": turns}, {"text": f"{START}{END * 3}"})
    said = "Warning: The data spells out special tokens, first in {}, and they are read as those "
    assert cli("data", "hi.jsonl", "--model", "qwen3").err == ""
    assert cli("data", "hi.jsonl", "b.jsonl", "--model", "qwen3").err == (
        f"Warning: b.jsonl, line 2: {TOKEN_AS_TEXT}.\n"
        f'{said.format("b.jsonl, line 3")}tokens: 4 in all, 3 of "{END}", 1 of "{START}".\n'
    )
    monkeypatch.setattr(cutting, "PART", 300)
    monkeypatch.setattr(cutting, "SEARCHED", 40)
    Path("c.txt").write_text("a line\n" * 200 + f"{END}\n" * 200)
    assert cli("data", "texts", "c.txt", "--model", "qwen3").err == (
        f'{said.format("c.txt, line 201")}tokens: 200 in all, 200 of "{END}".\n'
    )


def test_shards_share_a_warning(cli, files):
    for number in range(3):
        write_rows(Path(f"shard-{number}.jsonl"), HI | {"extra": 1})
    assert cli("data", "shard-*", "--model", "qwen3").err == (
        'Warning: The keys ["extra"] of shard-0.jsonl are not used. The same goes for 2 more of '
        "the files.\n"
    )


def identity(*names, model="qwen3", seq_len=32, **flags):
    data = plan_run(TrainConfig(model=model, data=names, seq_len=seq_len, **flags)).data
    assert json.loads(json.dumps(data.identity)) == data.without_padding().identity
    return json.dumps(data.identity)


def test_an_identity_follows_the_tokens_and_not_the_files(files):
    assert identity("hi.jsonl") == identity("q.csv", columns="question=Q,answer=A")
    write_rows(Path("long.jsonl"), HI, {"question": "q" * 99, "answer": "dropped"})
    assert identity("hi.jsonl") == identity("long.jsonl")
    rwkv = {"model": "model.pth", "seq_len": 2}
    assert identity("pair", **rwkv) == identity("text.jsonl", **rwkv)

    write_rows(Path("ho.jsonl"), HO)
    write_rows(Path("a.jsonl"), {"prompt": "a", "completion": "bc"})
    write_rows(Path("b.jsonl"), {"prompt": "ab", "completion": "c"})
    different = [
        identity("hi.jsonl"),
        identity("ho.jsonl"),
        identity("hi.jsonl", "ho.jsonl"),
        identity("ho.jsonl", "hi.jsonl"),
        identity("hi.jsonl", pack=True),
        identity("hi.jsonl", pack_len=16),
        identity("hi.jsonl", eval_data=[Path("a.jsonl")]),
        identity("hi.jsonl", eval_data=[Path("ho.jsonl")]),
        identity("hi.jsonl", eval_data=[Path("pair")]),
        identity("a.jsonl", "b.jsonl", model="model.pth"),  # these two differ only in their marks
        identity("b.jsonl", "a.jsonl", model="model.pth"),
        identity("pair", **rwkv),
        identity("pair", held_out_tokens=2, **rwkv),
    ]
    assert len(set(different)) == len(different)


def test_a_templates_date_does_not_change_overnight(cli, files):
    Path("t.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + CHATML)
    (ids,) = shown(cli, "hi.jsonl --model qwen3 --chat-template t.jinja")
    assert bytes(ids[:11]) == b"26 Jul 2024"


def test_every_file_of_real_data_trains_as_it_is(cli, data_folder):
    paths = [path for path in sorted(data_folder.iterdir()) if path.name != "README.md"]
    assert len(paths) >= 6
    sizes = ("--steps", 1, "--batch-size", 1, "--seq-len", 256, "--held-out-tokens", 0)
    for path in paths:
        flags = ("--preset", "llama-tiny", "--backend", "cpu", "--out", path.stem, *sizes)
        done = cli("train", "--data", path, *flags)
        assert done.status == 0, done.err
        (step,) = metrics(path.stem)
        assert (step["applied"], step["loss"]) == (True, pytest.approx(math.log(256), abs=0.2))
