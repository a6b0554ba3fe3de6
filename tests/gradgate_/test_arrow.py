"""Arrow files, and the folders in which `datasets` saves them."""

import gzip
import io
import json
from pathlib import Path

import pytest

from gradgate import GradgateError
from gradgate.data.rows import files
from gradgate.data.rows.reading import read_rows
from tests.gradgate_.chats import messages

pyarrow = pytest.importorskip("pyarrow")
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def arrow(rows, layout="stream"):
    table, file = pyarrow.Table.from_pylist(rows), io.BytesIO()
    with getattr(pyarrow.ipc, f"new_{layout}")(file, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return file.getvalue()


def texts(*words):
    return arrow([{"text": word} for word in words])


def save(folder, **shards):
    """As a Dataset's save_to_disk does, with a shard of one text for each name."""
    Path(folder).mkdir(parents=True)
    for name, word in shards.items():
        Path(folder, f"{name}.arrow").write_bytes(texts(word))
    listed = [{"filename": f"{name}.arrow"} for name in shards]
    Path(folder, "state.json").write_text(json.dumps({"_data_files": listed}))
    Path(folder, "dataset_info.json").write_text("{}")


def words_in(paths):
    return [row for path in paths for _, row in read_rows(path)]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("layout", ["stream", "file"])
def test_an_arrow_file_gives_its_rows(layout, pack):
    turns = [messages("user", "Hi", "assistant", f"é{number}") for number in range(5)]
    Path("a.arrow").write_bytes(pack(arrow([{"id": 1, "messages": t} for t in turns], layout)))
    assert [(n, row.messages) for n, row in read_rows(Path("a.arrow"))] == [*enumerate(turns, 1)]


def test_a_bad_arrow_file_is_named():
    whole, offsets = texts("a", "b", "c"), b"\0\0\0\0\1\0\0\0\2\0\0\0"
    for content, cause in {
        arrow([{"question": "a", "answer": a} for a in ("b", "c", None)]): "a.arrow, row 3: ",
        texts("a", "b")[:-8]: "ends in the middle of its Arrow data",
        whole[:-30]: "ends in the middle of its Arrow data",
        whole.replace(offsets, offsets.replace(b"\1\0\0\0", b"\1\0\0\x70")): "a.arrow as Arrow",
        b"text": "is not an Arrow file",
    }.items():
        Path("a.arrow").write_bytes(content)
        with pytest.raises(GradgateError, match=cause):
            words_in([Path("a.arrow")])


def test_a_saved_dataset_is_the_shards_that_it_lists_in_their_order():
    save("d", z="one", a="two")
    assert words_in(files.find_files([Path("d")])) == ["one", "two"]
    Path("d/cache-1f.arrow").write_bytes(texts("mapped"))
    Path("d/old.arrow").write_bytes(texts("stale"))
    with pytest.warns(UserWarning, match=r"Passed over d/cache-1f\.arrow, d/old\.arrow, as"):
        assert words_in(files.find_files([Path("d")])) == ["one", "two"]
    with pytest.warns(UserWarning, match=r"Passed over d/cache-1f\.arrow, as"):
        assert words_in(files.find_files([Path("d/*.arrow")])) == ["two", "stale", "one"]


@pytest.mark.parametrize(
    ("listed", "wanted"),
    [
        (["train", "validation", "test", "extra"], [["train"], ["validation"], ["test"]]),
        (["extra", "train"], [["train"], [], []]),
        (["extra"], [["extra"], [], []]),
    ],
)
def test_a_saved_dict_gives_the_splits_that_it_lists(listed, wanted):
    for split in ("train", "validation", "test", "extra"):
        save(f"d/{split}", data=split)
    Path("d/dataset_dict.json").write_text(json.dumps({"splits": listed}))
    with pytest.warns(UserWarning, match="Passed over"):
        assert [*map(words_in, files.find_splits([Path("d")]))] == wanted


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ('{"_data_files": [{"filename": "b.arrow"}]}', "lists 'b.arrow', which is not in d"),
        ('{"_data_files": [{"filename": "../d/a.arrow"}]}', "which is not in d"),
        ('{"_data_files": ["a.arrow"]}', "does not list the data set's files"),
        ('{"_data_files": [', "state.json is not valid JSON"),
    ],
)
def test_a_damaged_folder_is_refused(state, cause):
    save("d", a="one")
    Path("d/state.json").write_text(state)
    with pytest.raises(GradgateError, match=cause):
        files.find_files([Path("d")])
