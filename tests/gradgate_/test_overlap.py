"""Held-out data that is also trained on."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from gradgate.formats.long_array import BLOCK, LongArray
from gradgate.formats.native.checkpoint import read_progress
from gradgate.tokenization.tokenizer import ByteTokenizer
from gradgate.training.batches import overlap
from gradgate.training.loop import Loop
from tests.gradgate_.allocations import peak_of
from tests.gradgate_.chats import messages, write_rows
from tests.gradgate_.example_sets import example, example_set
from tests.gradgate_.runs import metrics

pytestmark = pytest.mark.usefixtures("cli", "qwen3", "pth")


def prose(seed, length=400):
    return "".join(np.random.default_rng(seed).choice(list("abcdefgh "), length))


def chat(n):
    return {"question": f"{n}+{n}", "answer": str(2 * n)}


def document(n):
    return {"text": prose(n, 40 + n)}


@pytest.fixture
def tune(cli):
    base = "train --backend cpu --out run --steps 1 --batch-size 1"
    return lambda flags: cli(*f"{base} {flags}".split())


@pytest.mark.parametrize(
    ("model", "row"),
    [("qwen3", chat), ("qwen3", document), ("model.pth", chat), ("model.pth", document)],
)
def test_what_is_also_trained_on_is_left_out_and_counted(tune, model, row):
    write_rows(Path("a.jsonl"), *map(row, range(6)))
    write_rows(Path("mixed.jsonl"), *map(row, (4, 7, 0, 8, 4)))
    write_rows(Path("clean.jsonl"), *map(row, (7, 8)))
    flags = f"--model {model} --data a.jsonl --seq-len 64"
    assert "3 left out of the held-out data" in tune(f"{flags} --eval-data mixed.jsonl").out
    assert "left out" not in tune(f"{flags} --eval-data clean.jsonl --out clean").out
    assert metrics()[0]["held_out_loss"] == metrics("clean")[0]["held_out_loss"]


@pytest.mark.parametrize(
    "flags",
    [
        "--model qwen3 --data chats.jsonl --eval-data chats.csv",
        "--model qwen3 --data long.jsonl --eval-data chats.jsonl",
        "--model qwen3 --data rows.jsonl --eval-data rows.jsonl --seq-len 20 --eval-seq-len 99",
        "--model qwen3 --data a.txt --data rows.jsonl --eval-data rows.jsonl --seq-len 16",
        "--model qwen3 --data rows.jsonl --eval-data part.txt",
        "--model model.pth --data a.txt --eval-data a.txt --seq-len 16",
        "--model model.pth --data ?.txt --eval-data b.txt --eval-data a.txt --seq-len 16",
    ],
)
def test_if_nothing_is_left_the_run_is_refused(tune, flags):
    write_rows(Path("chats.jsonl"), chat(1))
    Path("chats.csv").write_text("question,answer\n1+1,2\n")
    turns = messages("user", "1+1", "assistant", "2", "user", "Sure?", "assistant", "Yes.")
    write_rows(Path("long.jsonl"), {"messages": turns})
    write_rows(Path("rows.jsonl"), {"text": f"{prose(1)}\n"}, document(2))
    for name, text in {"a": prose(3), "b": prose(4), "part": prose(1)[50:]}.items():
        Path(f"{name}.txt").write_text(f"{text}\n")
    done = tune(flags)
    assert (done.status, done.out, Path("run").exists()) == (2, "", False)
    assert "is also trained on, so nothing is held out" in done.err


def test_the_same_prompt_with_another_reply_stays(tune):
    write_rows(Path("a.jsonl"), {"question": "1+1", "answer": "22"})
    write_rows(Path("b.jsonl"), chat(1))
    assert "2 tokens to score" in tune("--model qwen3 --data a.jsonl --eval-data b.jsonl").out


def test_rows_of_a_text_are_found_wherever_they_stand(tune):
    Path("a.txt").write_text(prose(1, BLOCK - 300) + prose(2, 1000) + prose(3))
    Path("b.txt").write_text(prose(4, 400) + prose(2, 1000)[7:608] + prose(5, 398) + "\n")
    out = tune("--model model.pth --data a.txt --eval-data b.txt --seq-len 200").out
    assert "799 tokens to score in 4 examples\nEval   3 left out" in out


def test_a_streams_tail_leaves_out_the_documents_that_it_repeats(tune):
    write_rows(Path("a.jsonl"), *map(document, (0, 1, 2, 3, 1)))
    out = tune("--model model.pth --data a.jsonl --seq-len 8 --held-out-tokens 86").out
    assert "44 held out\nEval   1 left out" in out


def test_a_run_resumes_with_other_held_out_data_and_keeps_both_bests(tune, monkeypatch):
    for name, numbers in {"a": range(4), "b": [5], "c": [66666]}.items():
        write_rows(Path(f"{name}.jsonl"), *map(chat, numbers))
    flags, take = "--model qwen3 --data a.jsonl --steps 4 --keep 1 --eval-every 1", Loop._take
    with monkeypatch.context() as patch:
        stop = signal.raise_signal
        patch.setattr(Loop, "_take", lambda *a, **k: stop(signal.SIGTERM) or take(*a, **k))
        tune(f"{flags} --eval-data b.jsonl")
    shutil.copytree("run", "overlapping")
    assert "held-out data has changed" in tune(f"{flags} --resume --eval-data c.jsonl").out
    best = min(row["held_out_loss"] for row in metrics()[1:])
    assert read_progress(Path("run/best.h5")).held_out_loss == best
    assert Path("run/step-000001.h5").exists()

    assert tune(f"{flags} --resume --eval-data a.jsonl --out overlapping").status == 0
    ours, theirs = ([row["loss"] for row in metrics(out)] for out in ("overlapping", "run"))
    assert ours == theirs
    assert "held_out_loss" not in json.dumps(metrics("overlapping")[1:])


def test_memory_does_not_grow_with_the_training_data():
    held_out = example_set([example([1, 2, 3] * 50)], 200)

    def peak(blocks):
        stream = LongArray(blocks * BLOCK, lambda start, stop: np.arange(start, stop) % 251)
        return peak_of(
            lambda: (
                overlap.new_examples(held_out, stream, ByteTokenizer()),
                overlap.new_rows(held_out, stream),
            )
        )

    assert peak(48) < 1.2 * peak(16)
