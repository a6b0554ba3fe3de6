import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

import gradgate
from gradgate.backends import Backend
from gradgate.oracle.spec.parameters import trainable_table
from tests.gradgate_.chats import write_rows
from tests.gradgate_.models import QWEN3, VERSE, random_weights, write_model

ROWS = [{"question": "q" * n, "answer": "a" * m} for n, m in ((1, 1), (2, 9), (30, 1))]


@pytest.fixture
def evaluate(cli, qwen3, tmp_path):
    write_rows(tmp_path / "rows.jsonl", *ROWS)
    return lambda flags: cli("eval", "--backend", "cpu", "--model", qwen3, *flags.split())


def summed_loss(model, ids, first):
    targets = [-100] * (first - 1) + ids[first:]
    return model.loss_and_grads([ids[:-1]], [targets]).loss * (len(ids) - first)


@pytest.mark.parametrize("flags", ["", "--batch-size 2", "--batch-size 3 --backend cuda"])
def test_the_loss_is_the_mean_over_all_reply_tokens(evaluate, qwen3, fake_gpu, flags):
    model, total = gradgate.load(qwen3, backend="cpu"), 0
    for row in ROWS[:2]:
        prompt = [257, *f"user\n{row['question']}".encode(), 258, 10, 257, *b"assistant\n"]
        total += summed_loss(model, [*prompt, *row["answer"].encode(), 258], len(prompt))
    assert json.loads(evaluate(f"--data rows.jsonl --limit 2 --json {flags}").out) == {
        "loss": pytest.approx(total / 12, rel=1e-6),
        "perplexity": pytest.approx(math.exp(total / 12), rel=1e-5),
        "tokens": 12,
        "rows": 2,
        "seq_len": 2048,
        "dropped": 0,
        "truncated": 0,
    }


def test_what_is_cut_is_said(evaluate):
    done = evaluate("rows.jsonl --seq-len 24")
    assert done.err == "In rows.jsonl, 1 dropped and 1 truncated at --seq-len 24.\n"
    assert done.out.startswith("loss ")
    assert done.out.endswith("(5 tokens in 2 examples)\n")


def test_every_token_of_a_text_but_the_first_is_scored(evaluate, pth, verse):
    model, ids = gradgate.load(pth, backend="cpu"), list(VERSE.encode())
    total = sum(summed_loss(model, ids[at : at + 513], 1) for at in (0, 512, 1024))
    result = json.loads(evaluate(f"{verse} --model {pth} --batch-size 2 --json").out)
    assert (result["tokens"], result["loss"]) == (1379, pytest.approx(total / 1379, rel=1e-5))


def test_nothing_is_trainable_in_eval_or_generate(evaluate, cli, monkeypatch):
    seen, engine = [], Backend.engine
    monkeypatch.setattr(Backend, "engine", lambda *args: seen.append(args[1]) or engine(*args))
    evaluate("rows.jsonl")
    cli("generate", "--model", "qwen3", "--prompt", "a", "--tokens", 1, "--quantize", "nf4")
    assert [(trainable_table(c), c.quantize) for c in seen] == [({}, None), ({}, "nf4")]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "Give a data file"),
        ("nowhere.jsonl", "Cannot read nowhere.jsonl"),
        ("rows.jsonl --seq-len 4", "cuts off every reply"),
        ("rows.jsonl --limit 0", "--limit must be a whole number of at least 1"),
        ("verse.txt --chat-template verse.txt", "the data is only text"),
        ("rows.jsonl --model huge", "its weights have diverged"),
    ],
)
def test_bad_input_is_one_line(evaluate, verse, flags, cause):
    weights = random_weights(QWEN3)
    write_model(Path("huge"), weights=weights | {QWEN3.head: weights[QWEN3.head] * 1e30})
    done = evaluate(flags)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert cause in done.err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(
    ("redirection", "status", "error"),
    [(">&-", 0, ""), (">/dev/full", 2, "Error: No space left on device.\n")],
)
def test_a_closed_or_full_stdout_is_no_traceback(
    qwen3, verse, pytestconfig, redirection, status, error
):
    flags = verse, "--model", qwen3, "--backend", "cpu", "--seq-len", "16", "--limit", "1"
    command = [sys.executable, "-m", "gradgate", "eval", *flags]
    shell = ["sh", "-c", f'"$@" {redirection}', "sh", *command]
    done = subprocess.run(shell, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert (done.returncode, done.stderr) == (status, error)
