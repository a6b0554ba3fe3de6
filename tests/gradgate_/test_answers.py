"""`generate --data FILE --out FILE`."""

import json
from pathlib import Path

import pytest

from gradgate.formats.native.answers import Answers
from tests.gradgate_.chats import WITH_TOOLS, messages, tokenizer, write_rows
from tests.gradgate_.scripted import script, watch

OUT, PARTIAL = Path("out.jsonl"), Path("out.jsonl.partial")
ROWS = [{"prompt": text} for text in ("a", "b", "a", "c", "a")]


@pytest.fixture
def answer(cli, qwen3):
    write_rows(Path("in.jsonl"), *ROWS)
    flags = "generate --model qwen3 --backend cpu --data in.jsonl --out out.jsonl --tokens 3"
    return lambda *more: cli(*flags.split(), *more)


def lines(path=OUT):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def interrupted(answer, monkeypatch, *flags, after=3):
    add = Answers.add

    def failing(answers, line):
        if len(answers.places) == after:
            raise KeyboardInterrupt
        add(answers, line)

    with monkeypatch.context() as patch:
        patch.setattr(Answers, "add", failing)
        done = answer(*flags)
    assert (done.status, OUT.exists()) == (130, False)
    return done


def test_the_answers_end_in_the_order_of_their_prompts(answer, monkeypatch):
    script(monkeypatch, b"x" * 20, [*b"y", 258])
    done = answer("--tokens", 20, "--batch-size", 2, "--samples", 2)
    assert (done.out, done.err) == ("Wrote 10 answers to out.jsonl.\n", "")
    assert [(x["index"], x["sample"]) for x in lines()] == [divmod(n, 2) for n in range(10)]
    second = lines()[1]
    assert len(second.pop("logprobs")) == 2
    own = {"prompt": "a", "completion": "y", "stopped": True, "ids": [121, 258]}
    assert second == {"index": 0, "sample": 1} | own
    assert [path.name for path in Path().glob("out*")] == ["out.jsonl"]


ASKED = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("name", "content", "flags", "prompt", "reference"),
    [
        ("a.txt", "\nQ\r\n\n", [], ASKED, None),
        ("a.txt", '{"prompt": "Q"}', ["--raw"], "Q", None),
        ("a.csv", "Prompt\nQ\n", [], ASKED, None),
        ("a.csv", "X;Y\nQ;A\n", ["--columns", "question=X,answer=Y"], ASKED, "A"),
        ("a.json", [{"instruction": "Q", "input": ""}], [], ASKED, None),
        ("a.json", [{"instruction": "Q", "output": None}], ["--raw"], "Q", None),
        ("a.json", [{"text": "Q"}], [], "Q", None),
        ("a.json", [{"text": "Q"}], ["--chat"], ASKED, None),
        ("a.json", [{"messages": messages("user", "Q")}], [], ASKED, None),
        ("a.json", [{"messages": messages("user", "Q", "assistant", "A")}], [], ASKED, "A"),
        ("a.json", [{"prompt": messages("user", "Q"), "completion": ""}], [], ASKED, None),
        ("a.json", [{"input_ids": [97, 98, 99], "labels": [-100, -100, 99]}], [], "ab", [99]),
    ],
)
def test_each_layout_gives_its_prompt(answer, monkeypatch, name, content, flags, prompt, reference):
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    begun = watch(monkeypatch, "begin")
    assert answer("--data", name, *flags).err == ""
    assert ["".join(tokenizer().spell(ids)) for _, _, ids, _ in begun] == [prompt]
    assert lines()[0].get("reference") == reference


def test_a_rows_id_system_and_tools_are_kept(answer, monkeypatch):
    Path("t.jinja").write_text(WITH_TOOLS)
    tools = [{"type": "function", "function": {"name": "weather"}}]
    write_rows(Path("in.jsonl"), {"id": 7, "question": "Q", "system": "Mine", "tools": tools})
    begun = watch(monkeypatch, "begin")
    assert answer("--chat-template", "t.jinja", "--system", "Other").err == ""
    text, [line] = "".join(tokenizer().spell(begun[0][2])), lines()
    assert ("weather" in text, "Mine" in text, "Other" in text) == (True, True, False)
    assert (line["id"], line["tools"]) == (7, tools)


def test_an_interrupted_file_goes_on_with_its_seed_and_repeats(answer, monkeypatch):
    assert "has 3 of 5 answers" in interrupted(answer, monkeypatch).err
    seed = lines(PARTIAL)[0]["settings"]["seed"]
    header, first, _, third = PARTIAL.read_bytes().splitlines(keepends=True)
    PARTIAL.write_bytes(header + first + b"\0\0\n" + third + third[:-1])  # as after a crash
    begun = watch(monkeypatch, "begin")
    assert "Going on after 2 of 5" in answer("--batch-size", 1).out
    assert len(begun) == 3
    answer("--out", "whole.jsonl", "--seed", seed)
    for line, whole in zip(lines(), lines(Path("whole.jsonl")), strict=True):
        assert line == whole | {"logprobs": pytest.approx(whole["logprobs"], abs=1e-4)}  # batched
    assert len({str(line["ids"]) for line in lines()}) == 5


def test_another_command_is_refused_and_changes_nothing(answer, monkeypatch, qwen3):
    interrupted(answer, monkeypatch, "--seed", 1)
    before = PARTIAL.read_bytes()
    write_rows(Path("other.jsonl"), *ROWS[::-1])
    for flags, cause in [
        (["--data", "other.jsonl"], "another command: the data differs; undo"),
        (["--seed", 2, "--stop", "x"], '--stop was not given and is ["x"], and --seed was 1 and'),
        (["--system", "S"], "the prompts have other tokens"),
        (["--quantize", "nf4"], "the model differs"),
    ]:
        assert cause in answer(*flags).err
    assert PARTIAL.read_bytes() == before


def test_a_dash_is_no_file(answer):
    assert "--out must name a file" in answer("--out", "-").err


@pytest.mark.parametrize("path", [OUT, PARTIAL])
def test_a_users_file_is_never_touched(answer, path):
    path.write_text("mine")
    assert f"{path} " in answer().err
    assert {p: p.read_text() for p in Path().glob("out*")} == {path: "mine"}


def test_a_kill_at_the_very_end_is_made_good(answer, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", lambda *_, **__: None)
        answer()
    whole = OUT.read_bytes()
    OUT.write_text("mine")
    assert "already exists, so the answers stay" in answer().err
    assert OUT.read_text() == "mine"
    OUT.write_bytes(whole)
    assert (answer().status, PARTIAL.exists(), OUT.read_bytes()) == (0, False, whole)


def test_a_bad_row_is_refused_before_any_sampling_or_else_skipped(answer):
    write_rows(Path("in.jsonl"), ROWS[0], {"messages": messages("assistant", "A")}, {"prompt": ""})
    assert "line 2: the conversation has no turn to reply to. --skip-bad-rows" in answer().err
    assert not [*Path().glob("out*")]
    said = answer("--skip-bad-rows").err
    assert "Skipped 1 bad row" in said
    assert "Left out as empty: in.jsonl, line 3" in said
    assert len(lines()) == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data in.jsonl", "--data needs --out"),
        ("--out a", "--out is for --data"),
        ("--data in.jsonl --out a --prompt b", "either --prompt or --data"),
        ("--data in.jsonl --out in.jsonl", "in.jsonl already exists"),
        ("--data in.jsonl --out .", ". already exists"),
        ("--data in.jsonl --out in.jsonl/a", "Cannot write"),
        ("--samples 2", "A chat has one reply a turn"),
        ("--stop-ids 264", "--stop-ids has 264"),
    ],
)
def test_flags_that_do_not_go_together_are_one_line(answer, cli, flags, cause):
    done = cli("generate", "--model", "qwen3", "--backend", "cpu", *flags.split())
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert cause in done.err
