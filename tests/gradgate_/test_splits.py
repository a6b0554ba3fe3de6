"""A folder's held-out files are never trained on, and a corpus is not mistaken for a data set."""

import warnings
from pathlib import Path

import pytest

from gradgate import GradgateError
from gradgate.data.rows import files


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def folder(names):
        for path in (Path("d", name) for name in names.split()):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("a")

    return folder


def listed(paths):
    return " ".join(str(path.relative_to("d")) for path in paths)


def said(find, *names):
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = find([Path(name) for name in names])
    return found, [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("train", "validation", "test", "neither"),
    [
        ("train.jsonl", "", "test.jsonl", ""),
        ("Train.CSV.gz", "Valid.csv", "holdout.csv", ""),
        ("train1.json train2.json", "dev.json", "eval.json test_hard.json", "all.json"),
        ("trainset.tsv", "valData.tsv", "test_set.tsv", ""),
        ("train.txt", "val.txt", "test.txt", "vocab.txt"),
        ("wiki.train.txt", "wiki.valid.txt", "wiki.test.txt", ""),
        ("sums_train.jsonl", "", "maps_test.jsonl", ""),
        ("train/a.md train/test-of-time.txt", "validation/a.md", "testing/b/train-fare.txt", ""),
        ("train/unit_test_help.jsonl", "", "test/a.jsonl", ""),
        ("train_data/train.jsonl", "", "train_data/test.jsonl", ""),
        ("train_test_split/a_train.csv", "", "train_test_split/a_test.csv", ""),
        ("en/train.csv other/all.csv", "", "en/test.csv fr/test.csv", ""),
        (
            "data/train_sft-00000-of-00002-a1f.parquet data/train_sft-00001-of-00002-9c.parquet",
            "data/validation-00000-of-00001.parquet",
            "data/test_sft-00000-of-00001-77e.parquet",
            "data/unsupervised-00000-of-00001.parquet",
        ),
    ],
)
def test_a_folder_gives_each_splits_files(make, train, validation, test, neither):
    make(f"{train} {validation} {test} {neither}")
    assert listed(said(files.find_files, "d")[0]) == train
    assert [*map(listed, said(files.find_splits, "d")[0])] == [train, validation, test]
    assert listed(said(files.find_held_out, "d")[0]) == (validation or test)


@pytest.mark.parametrize(
    "names",
    [
        "emma.txt test-of-time.txt the-train-robbery.txt",
        "test-of-time.txt train.txt",
        "evaluation.md training.md",
        "apple.txt pear.txt plum.txt test.txt train.txt",
        "src/a.txt tests/a.txt train.txt",
        "cooking.jsonl dog_training.jsonl unit_test_help.jsonl",
        "contest.jsonl trains.jsonl",
        "more.jsonl train.jsonl",
    ],
)
def test_a_folder_without_splits_is_all_trained(make, names):
    make(names)
    assert [*map(listed, said(files.find_splits, "d")[0])] == [names, "", ""]


def test_a_test_file_without_a_train_split_is_ambiguous(make):
    make("a.jsonl test.jsonl")
    with pytest.raises(GradgateError, match=r"d/test\.jsonl looks held out"):
        files.find_files([Path("d")])
    assert listed(files.find_files([Path("d/*.jsonl")])) == "a.jsonl test.jsonl"


def test_what_is_left_out_is_said(make):
    make("all.csv test.csv train.csv val.csv")
    stray, test, train, validation = (
        "Passed over d/all.csv, as in no split.",
        "Passed over d/test.csv, as the test split.",
        "Passed over d/train.csv, as the train split.",
        "Passed over d/val.csv, as the validation split.",
    )
    assert said(files.find_splits, "d")[1] == [stray, test]
    assert said(files.find_files, "d")[1] == [stray, test, validation]
    assert said(files.find_held_out, "d")[1] == [stray, test, train]


@pytest.mark.parametrize("names", [["d/*.csv"], ["d/test.csv", "d/train.csv"], ["d/test.csv", "d"]])
def test_a_file_that_is_named_or_matched_is_taken(make, names):
    make("test.csv train.csv")
    splits, warned = said(files.find_splits, *names)
    assert ([*map(listed, splits)], warned) == (["test.csv train.csv", "", ""], [])


@pytest.mark.parametrize(
    ("names", "held_out"), [("dev.csv test.csv", "dev.csv"), ("a.csv b.csv", "a.csv b.csv")]
)
def test_held_out_data_needs_no_train_split(make, names, held_out):
    make(names)
    assert listed(said(files.find_held_out, "d")[0]) == held_out
