"""`Model.evaluate`, `generate` and `export` do what their commands do."""

import json
from pathlib import Path

import numpy as np
import pytest

import gradgate
from gradgate import GradgateError
from gradgate.terminal import printable
from tests.gradgate_.chats import messages, write_rows
from tests.gradgate_.exports import random_adapter
from tests.gradgate_.models import QWEN3
from tests.gradgate_.runs import files
from tests.gradgate_.scripted import script

ROWS = [{"Q": f"{n} + 1?", "A": f"{n + 1}"} for n in range(3)]
COLUMNS = "question=Q,answer=A"


@pytest.fixture
def model(cli, qwen3):
    return gradgate.load(qwen3, backend="cpu")


def test_evaluate_gives_the_commands_json_for_a_file_or_its_rows(cli, model):
    path = write_rows(Path("a.jsonl"), *ROWS)
    flags = f"a.jsonl --model qwen3 --backend cpu --columns {COLUMNS} --limit 2 --json"
    expected = json.loads(cli("eval", *flags.split()).out)
    for data in (path, ["a.jsonl"], iter(ROWS)):
        assert model.evaluate(data, columns=COLUMNS, limit=2) == expected


def test_a_runs_model_takes_its_columns(cli, qwen3):
    run = gradgate.train(model=qwen3, data=ROWS, columns=COLUMNS, lora_rank=2, backend="cpu")
    assert run.model.evaluate(ROWS)["rows"] == 3


@pytest.mark.parametrize("chat", [True, False])
def test_generate_gives_the_commands_text(cli, model, chat):
    flags = "generate --model qwen3 --backend cpu --prompt Hi --tokens 9 --seed 4 --top-p 0.1"
    shown = cli(*flags.split(), "--chat" if chat else "--raw").out
    (found,) = model.generate(["Hi"], tokens=9, seed=4, top_p=0.1, chat=chat)
    assert shown == printable(f"{'' if chat else 'Hi'}{found.text}\n")
    assert (len(found.ids), len(found.logprobs), found.stopped) == (9, 9, False)


def test_a_string_its_turns_and_its_ids_are_the_same_prompt(model):
    text = [257, *b"user\nHi", 258, 10, 257, *b"assistant\n"]
    prompts = ["Hi", messages("user", "Hi"), text, np.array(text)]
    first, *others = model.generate(prompts, tokens=4, temperature=0)
    assert others == [first] * 3
    alone = [model.generate(lone, tokens=4, temperature=0) for lone in prompts]
    assert [(found.text, found.ids) for [found] in alone] == [(first.text, first.ids)] * 4
    assert model.generate([]) == []


@pytest.mark.parametrize("source", ["qwen3", "model.pth"])
def test_logprobs_are_the_models_own_at_any_temperature(cli, qwen3, pth, source):
    model = gradgate.load(source, backend="cpu", precision="strict")
    (found,) = model.generate([[5, 6]], tokens=4, temperature=3, seed=0)
    logits = model.logits([[5, 6, *found.ids]])[0, 1:-1]
    expected = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    assert found.logprobs == pytest.approx(expected[range(4), found.ids], abs=1e-9)


def test_the_end_marker_is_among_the_ids_but_not_in_the_text(model, monkeypatch):
    script(monkeypatch, [*b"ab", 258])
    (found,) = model.generate(["Hi"])
    assert (found.text, found.ids, found.stopped) == ("ab", [97, 98, 258], True)


def test_ids_need_no_tokenizer(model, qwen3):
    (expected,) = model.generate([[5, 6]], tokens=3, temperature=0)
    for path in qwen3.glob("tokenizer*"):
        path.unlink()
    (found,) = gradgate.load(qwen3, backend="cpu").generate([[5, 6]], tokens=3, temperature=0)
    assert (found.text, found.ids) == ("", expected.ids)


def test_the_kernels_generate_and_evaluate_with_a_trainable_model(model, qwen3):
    kernels = gradgate.load(qwen3, backend="emulated", precision="strict")
    found, expected = (m.generate([[5, 6]], tokens=2, temperature=0)[0] for m in (kernels, model))
    assert (found.ids, found.logprobs) == (expected.ids, pytest.approx(expected.logprobs, abs=1e-4))
    found, expected = (m.evaluate(ROWS[:1], columns=COLUMNS)["loss"] for m in (kernels, model))
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("format", [None, "peft"])
def test_export_writes_the_commands_files(cli, qwen3, format):
    random_adapter(Path("lora"), QWEN3, qwen3)
    flags = f"export --model qwen3 --adapter lora --out typed --format {format or 'hf'}"
    assert cli(*flags.split()).status == 0
    assert gradgate.load(qwen3, "lora", backend="cpu").export("called", format) == Path("called")
    assert files("called") == files("typed")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m: m.generate([3.5]), "A prompt must be a string, a list of turns or a list of"),
        (lambda m: m.generate([[]]), "A prompt must be"),
        (lambda m: m.generate(None), "A prompt must be"),
        (lambda m: m.generate([[1, 264]]), "A prompt has token 264"),
        (lambda m: m.generate([[{"role": "king", "content": "?"}]]), 'in turn 1 of "prompt"'),
        (lambda m: m.generate(["\udce9"]), "The prompt is not valid UTF-8."),
        (lambda m: m.generate(["a"], tokens=0), "tokens must be a whole number of at least 1"),
        (lambda m: m.generate(["a"], topp=1), "did you mean top_p?"),
        (lambda m: m.evaluate(ROWS), "data, row 1: the row has the keys"),
        (lambda m: m.evaluate(5), "data must be a path"),
        (lambda m: m.evaluate("a.jsonl", batch_size=0), "batch_size must be"),
        (lambda m: m.export("out", "onnx"), "format must be one of hf, peft,"),
        (lambda m: m.export("out", "peft"), "qwen3 has no adapter"),
        (lambda m: m.export("qwen3"), "qwen3 already exists"),
    ],
)
def test_bad_input_is_named(model, call, cause):
    with pytest.raises(GradgateError) as error:
        call(model)
    assert cause in str(error.value)
