"""What Hugging Face's `datasets` writes reads like the rows that it was given."""

import json
from contextlib import suppress

import datasets
import pytest
from datasets.data_files import get_data_patterns, resolve_pattern

from gradgate.data.rows.files import find_files, find_splits
from gradgate.data.rows.reading import read_rows
from tests.gradgate_.chats import messages, write_rows

pytestmark = pytest.mark.filterwarnings("ignore:Passed over")


def calling(name, **arguments):
    properties = {key: {"type": "string"} for key in arguments}
    schema = {"type": "object", "properties": properties, "required": list(arguments)}
    function = {"name": name, "arguments": arguments}
    turns = messages("user", "Go", "assistant", "", "tool", "1", "assistant", "Done")
    turns[1]["tool_calls"] = [{"id": "a", "type": "function", "function": function}]
    turns[2]["tool_call_id"] = "a"
    tool = {"type": "function", "function": {"name": name, "parameters": schema}}
    return {"messages": turns, "tools": [tool]}


ROWS = [calling("rain", city="Oslo"), calling("pay", to="Ann", coin="euro"), calling("sun", on="1")]


def rows_in(paths):
    return [row for path in paths for _, row in read_rows(path)]


def texts(*words):
    return datasets.Dataset.from_dict({"text": list(words)})


@pytest.mark.parametrize("mixed", [None, "use_json"])
@pytest.mark.parametrize(
    ("writer", "name"), [("save_to_disk", "d"), ("to_parquet", "a.parquet"), ("to_json", "a.jsonl")]
)
def test_tool_use_comes_back_without_its_padding(tmp_path, writer, name, mixed):
    getattr(datasets.Dataset.from_list(ROWS, on_mixed_types=mixed), writer)(tmp_path / name)
    found = rows_in(find_files([tmp_path / name]))
    wanted = rows_in([write_rows(tmp_path / "clean.jsonl", *ROWS)])
    assert found == wanted
    assert json.dumps([row.tools for row in found]) == json.dumps([row.tools for row in wanted])


def test_a_dataset_is_read_as_it_loads_after_a_map_and_an_earlier_save(tmp_path):
    texts("old", "older").save_to_disk(tmp_path, num_shards=2)
    texts(*"abcdefg").shuffle(seed=0).select(range(5)).save_to_disk(tmp_path, num_shards=3)
    loaded = datasets.load_from_disk(tmp_path)
    loaded.map(lambda row: {"text": row["text"].upper()})
    assert list(tmp_path.glob("cache-*.arrow"))
    assert rows_in(find_files([tmp_path])) == list(loaded["text"])


def test_a_dataset_dict_gives_its_splits(tmp_path):
    names = ("train", "validation", "test", "unsupervised")
    datasets.DatasetDict({name: texts(name) for name in names}).save_to_disk(tmp_path)
    assert [*map(rows_in, find_splits([tmp_path]))] == [["train"], ["validation"], ["test"]]


@pytest.mark.parametrize(
    "names",
    [
        "train.csv dev.csv test.csv",
        "my_train_file.csv my_val_file.csv eval1.csv",
        "training/a.jsonl valid/b.jsonl data/testing/c.jsonl",
        "data/train-00000-of-00001.json data/test-00000-of-00001.json",
    ],
)
def test_a_folder_has_the_splits_that_datasets_finds(tmp_path, names):
    for path in (tmp_path / name for name in names.split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("a")
    patterns = get_data_patterns(str(tmp_path))
    for split, ours in find_splits([tmp_path])._asdict().items():
        theirs = set()
        for pattern in patterns.get(split, []):
            with suppress(FileNotFoundError):
                theirs.update(resolve_pattern(pattern, str(tmp_path)))
        assert set(map(str, ours)) == theirs
