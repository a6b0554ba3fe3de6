"""Rows that are `input_ids` and `labels` already."""

import json
from pathlib import Path

import datasets
import numpy as np
import pytest

import gradgate
from tests.gradgate_.chats import write_rows

IDS, X = [5, 6, 7, 8], -100
ROW = {"input_ids": IDS, "labels": [X, X, 7, 8]}


@pytest.fixture
def show(cli, qwen3):
    def run(*rows, flags=()):
        return cli("data", write_rows(Path("a.jsonl"), *rows), "--model=qwen3", "--json", *flags)

    return run


def examples(done):
    assert done.status == 0, done.err
    return [tuple(json.loads(line).values()) for line in done.out.splitlines()]


@pytest.mark.parametrize(
    ("beside", "expected"),
    [
        ({}, [(IDS, [1, 2, 3])]),
        ({"labels": None}, [(IDS, [1, 2, 3])]),
        ({"labels": [5, X, 7, X]}, [(IDS, [2])]),
        ({"labels": [X, 6.0, 7.0, X]}, [(IDS, [1, 2])]),
        ({"completion_mask": [0, 0, 1, 1]}, [(IDS, [2, 3])]),
        ({"completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 1, 1, 0]}, [(IDS, [2])]),
        ({"labels": IDS, "completion_mask": [0, 0, 1, 1]}, [(IDS, [1, 2, 3])]),
        ({"labels": IDS, "attention_mask": [1, 1, 1, 0]}, [([5, 6, 7], [1, 2])]),
        ({"attention_mask": [False, False, True, True]}, [([7, 8], [1])]),
        ({"seq_lengths": [2, 2]}, [([5, 6], [1]), ([7, 8], [1])]),
        ({"question": "Hi", "answer": "Ho"}, [(IDS, [1, 2, 3])]),
    ],
)
def test_the_ids_stay_as_they_are_and_labels_or_masks_say_what_is_trained(show, beside, expected):
    assert examples(show({"input_ids": IDS} | beside)) == expected


def test_text_beside_ids_is_named_as_unused_and_can_be_chosen(show):
    assert 'The keys ["text"] of a.jsonl are not used' in show(ROW | {"text": "ab"}).err
    chosen = show(ROW | {"text": "ab"}, flags=["--columns", "text=text"])
    assert examples(chosen) == [([*b"ab", 258], [1, 2])]


def test_a_masked_row_is_dropped_and_a_long_one_cut(show):
    done = show(ROW | {"labels": [5, X, X, X]}, ROW, flags=["--seq-len", 3])
    assert examples(done) == [([5, 6, 7], [2])]
    assert "Dropped 1 of 2 rows of a.jsonl as wholly masked, first in line 1" in done.err


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"input_ids": [259, 6, 7, 8]}, "holds 259, but the tokenizer's ids are 0 to 258"),
        ({"input_ids": [X, 6, 7, 8]}, "holds -100"),
        ({"input_ids": [10**30, 6, 7, 8]}, "not a list of whole numbers"),
        ({"input_ids": [5.5, 6, 7, 8]}, "not a list of whole numbers"),
        ({"input_ids": [IDS]}, "not a list of whole numbers"),
        ({"labels": 1}, '"labels" is 1, not a list'),
        ({"labels": [X, 6]}, '"labels" has 2 values, but "input_ids" has 4'),
        ({"labels": [X, 7, 8, 9]}, "these look shifted already"),
        ({"labels": [X, 6, 9, 8]}, 'has 9 at index 2, where "input_ids" has 7'),
        ({"attention_mask": [1, 0, 1, 1]}, "only the ends can be padding"),
        ({"attention_mask": [1, 1, 2, 2]}, "a mask has only 0 and 1"),
        ({"images": ["a.png"]}, "only text is trained"),
        ({"seq_lengths": [2, 1]}, "does not divide"),
    ],
)
def test_a_bad_row_is_named_or_skipped(show, change, cause):
    done = show(ROW, ROW | change)
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert "a.jsonl, line 2: " in done.err
    assert cause in done.err
    assert examples(show(ROW, ROW | change, flags=["--skip-bad-rows"])) == [(IDS, [2, 3])]


def test_every_format_gives_the_loss_of_the_shifted_labels(cli, qwen3):
    model, rows = gradgate.load(qwen3, backend="cpu"), datasets.Dataset.from_list([ROW])
    rows.to_parquet("a.parquet")
    rows.save_to_disk("saved")
    Path("a.csv").write_text(f'input_ids,labels\n"{IDS}","{ROW["labels"]}"\n')
    expected = model.loss_and_grads([[5, 6, 7]], [[X, 7, 8]]).loss
    arrays = [{key: np.array(values) for key, values in ROW.items()}]
    for data in ("a.parquet", "saved", "a.csv", rows, arrays):
        assert model.evaluate(data)["loss"] == pytest.approx(expected, rel=1e-6)
    run = gradgate.train(model=qwen3, data=rows, backend="cpu", out="run")
    assert run.metrics[0]["loss"] == pytest.approx(expected, rel=1e-6)


def test_for_a_preset_they_are_examples_and_join_no_stream(train, verse):
    write_rows(Path("a.jsonl"), ROW)
    assert "rows of token ids, which cannot join" in train("--data", "a.jsonl", "--data", verse).err
    assert "2 tokens to train on in 1 example" in train("--data", "a.jsonl").out
