import gzip
import os
from pathlib import Path

import pytest

from gradgate import GradgateError
from gradgate.data.rows.files import find_files, kind_of

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def files(*names):
        for path in map(Path, names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("a")

    return files


def found(*names):
    return [str(path) for path in find_files([Path(name) for name in names])]


def test_a_folder_gives_its_data_by_name_and_counts_the_rest(make):
    data = ["d/a/z.CSV.gz", "d/b.md", "d/c.idx"]
    make(*data[::-1], "d/c.bin", "d/.git/x.txt", "d/README.md", "d/e.png", "d/model.bin")
    Path("d/empty.txt").touch()
    Path("d/a/loop").symlink_to("..")
    with pytest.warns(UserWarning, match=r"over d/\.git, d/README\.md, d/e\.png and 2 more, as"):
        assert found("d") == data
    assert [kind_of(Path(name)) for name in data] == ["rows", "text", "tokens"]


def test_a_pattern_takes_any_file_and_the_order_given_is_kept(make):
    make("z.txt", "d/b.py", "d/a/c.py", "[x].txt", "x.txt")
    assert found("z.txt", "d/**/*.py", "[x].txt") == ["z.txt", "d/a/c.py", "d/b.py", "[x].txt"]
    assert found("d/**/*") == ["d/a/c.py", "d/b.py"]
    with pytest.warns(UserWarning, match=r"Passed over d/\.\./z\.txt, as given before"):
        assert found("z.txt", "d/../z.txt") == ["z.txt"]


@pytest.mark.parametrize("name", ["d", "d/*"])
@pytest.mark.parametrize("blank", [b"\n", "\r\n".encode("utf-16"), gzip.compress(b"", mtime=0)])
def test_a_blank_file_is_passed_over_like_an_empty_one(make, name, blank):
    make("d/a.txt")
    Path("d/b.txt").write_bytes(blank)
    with pytest.warns(UserWarning, match=r"Passed over d/b\.txt, as empty"):
        assert found(name) == ["d/a.txt"]


def test_a_pattern_in_quotes_may_start_at_home(make, tmp_path, monkeypatch):
    make("home/a.txt")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert found("~/*.txt") == [str(tmp_path / "home/a.txt")]


@pytest.mark.parametrize("name", ["d", "d/*", "d/**/*.json*"])
def test_a_run_among_its_data_is_passed_over(make, name):
    data = ["d/a.jsonl", "d/sets/identity.json"]
    make(*data, "d/run/identity.json", "d/run/run.toml", "d/run/merged/config.json")
    with pytest.warns(UserWarning, match="Passed over d/run"):
        assert found(name) == data


@pytest.mark.parametrize("name", ["d", "d/*.json*"])
def test_a_run_may_share_its_datas_folder(make, name):
    make("d/a.jsonl", "d/identity.json", "d/.lock", "d/metrics.jsonl", "d/adapter/a.json")
    with pytest.warns(UserWarning, match="Passed over"):
        assert found(name) == ["d/a.jsonl"]


@pytest.mark.parametrize("names", [["a.v1"], ["a.v1.bin"], ["a.*"], ["a.v1.bin", "a.v1.idx"]])
def test_a_pair_of_token_files_is_its_index(make, names):
    make("a.v1.bin", "a.v1.idx")
    assert found(*names) == ["a.v1.idx"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("none.txt", "Cannot read none.txt: No such file"),
        ("*.txt", r"No file matches \*\.txt"),
        ("d", "d holds no data file"),
        ("a.bin", "a.idx is missing"),
        ("pipe", "pipe is not a file"),
    ],
)
def test_a_name_that_means_no_data_is_an_error(make, name, cause):
    make("d/a.png", "a.bin")
    os.mkfifo("pipe")
    with pytest.raises(GradgateError, match=cause):
        found(name)
