"""A bad row stops a run, or is skipped, counted and listed."""

import json
import re
import warnings
from pathlib import Path

import pytest

from gradgate import GradgateError
from gradgate.data.chat.chat import Chat
from gradgate.data.rows.reading import first_row
from gradgate.data.tokens import token_cache, tokenising, workers
from gradgate.data.tokens.encoding import Encoder
from gradgate.formats import row
from tests.gradgate_.allocations import peak_of
from tests.gradgate_.chats import tokenizer
from tests.gradgate_.models import CHATML

PICKY = "{% if messages[0].content == 'no' %}{{ raise_exception('Not that') }}{% endif %}" + CHATML
ONE, TWO = (json.dumps({"question": word, "answer": "é"}).encode() for word in ("one", "two"))
LAYOUTS = {
    "jsonl": (ONE + b"\n", b"\n" + TWO),
    "json": (b"[" + ONE + b",\n", b",\n" + TWO + b"]"),
    "csv": ("question,answer\none,é\n".encode(), "\ntwo,é\n".encode()),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(name, content):
    Path(name).write_bytes(content)
    return Path(name)


def read(*files, template=PICKY, **options):
    """The tokens and the warnings."""
    encoder = Encoder(tokenizer(), Chat(tokenizer(), {"default": template}))
    with warnings.catch_warnings(record=True, action="always") as caught:
        tokens, _ = tokenising.tokenise(files, encoder, None, **options)
    return tokens.read().tolist(), [str(warning.message) for warning in caught]


def clean():
    return read(saved("clean.jsonl", ONE + b"\n" + TWO))[0]


@pytest.mark.parametrize(
    ("kind", "bad", "cause"),
    [
        ("jsonl", b'{"question": "a', "not one whole JSON object"),
        ("jsonl", b"oops", "the row is not an object"),
        ("jsonl", b'{"q": 1}', 'the row has the keys ["q"]'),
        ("jsonl", b'{"text": "caf\xe9"}', "byte 0xe9 is not valid UTF-8"),
        ("jsonl", b"\0" * 99, "there is a zero byte"),
        ("jsonl", b'{"text": "' + b"a" * 999 + b'"}', "the row is longer than 200"),
        ("jsonl", b'{"question": "no", "answer": "a"}', "Not that"),
        ("json", b"null", "the row is not an object"),
        ("json", b'{"text": "a", "text": "b"}', 'the key "text" appears twice'),
        ("json", b'{"text": "caf\xe9"}', "byte 0xe9 is not valid UTF-8"),
        ("json", b'{"text": "a\tb"}', "Invalid control character"),
        ("csv", b"a,b,c", "the row has 3 cells"),
        ("csv", b'"a\nb"', "the row has 1 cell"),
        ("csv", b'"Hi" I said,b', "a quote ends inside a cell"),
        ("csv", b"caf\xe9,b", "byte 0xe9 is not valid UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_stops_the_run_or_is_skipped(monkeypatch, kind, bad, cause):
    monkeypatch.setattr("gradgate.formats.text.BLOCK", 64)
    monkeypatch.setattr(row, "LONGEST", 200)
    path = saved(f"a.{kind}", bad.join(LAYOUTS[kind]))
    named = rf"a\.{kind}, line {3 if kind == 'csv' else 2}: .*{re.escape(cause)}.*\."
    tokens, [warning] = read(path, skip_bad_rows=True)
    assert tokens == clean()
    assert re.fullmatch(f"Skipped 1 bad row:\n  {named}", warning)
    with pytest.raises(GradgateError, match=f"{named} --skip-bad-rows leaves"):
        read(path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", b'{"text": oops}'.join(LAYOUTS["json"]), "line 2: not one whole JSON object"),
        ("a.csv", b'"open,b'.join(LAYOUTS["csv"]), "line 3: a quote is never closed"),
        ("a.csv", b'"a "b\nc,d\ne",f'.join(LAYOUTS["csv"]), "line 3: a quote ends inside a cell"),
        ("a.jsonl", ONE.decode().encode("utf-16-le"), "line 1: there is a zero byte"),
    ],
    ids=range(4),
)
@pytest.mark.parametrize("skips", [False, True])
def test_a_fault_that_hides_where_the_next_row_starts_is_an_error(name, content, cause, skips):
    with pytest.raises(GradgateError, match=cause) as error:
        read(saved(name, content), skip_bad_rows=skips)
    assert "--skip-bad-rows" not in str(error.value)


def test_a_part_of_a_broken_row_is_no_row():
    broken = b'{"parts": [\n  {"type": "text", "text": "Hi"}\n]}'
    tokens, [warning] = read(saved("a.jsonl", broken.join(LAYOUTS["jsonl"])), skip_bad_rows=True)
    assert (tokens, warning.splitlines()[0]) == (clean(), "Skipped 3 bad rows:")


def test_a_broken_template_is_not_blamed_on_the_rows():
    path = saved("a.jsonl", b'{"text": "a"}\n' + ONE)
    with pytest.raises(GradgateError, match=r"^The chat template"):
        read(path, template="{% if %}", skip_bad_rows=True)


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("template", ["Hello", "{{ raise_exception('Never') }}"])
def test_a_template_that_writes_no_conversation_makes_no_bad_rows(template, skips):
    path = saved("a.jsonl", b'{"text": "a"}\n' + ONE)
    with pytest.raises(GradgateError, match=r"^a\.jsonl, line 2: the chat template") as error:
        read(path, template=template, skip_bad_rows=skips)
    assert "--skip-bad-rows" not in str(error.value)


def test_the_error_for_a_file_of_bad_rows_shows_only_the_first():
    with pytest.raises(GradgateError, match=r"rows: a\.jsonl, line 1: [^\n]* And 29 more\.$"):
        read(saved("a.jsonl", b"oops\n" * 30), skip_bad_rows=True)


def test_a_row_must_be_left_in_some_file():
    bad, good = saved("a.jsonl", b"oops\n"), saved("b.jsonl", ONE + b"\n" + TWO)
    assert read(bad, good, skip_bad_rows=True)[0] == clean()
    with pytest.raises(GradgateError, match=r"No row of a\.jsonl is left. Skipped 1 bad row:"):
        read(bad, skip_bad_rows=True)


def lines_in_report(warning):
    shown, report = warning.split(" more. All are listed in ")
    listed = Path(report).read_text().splitlines()
    assert [line.strip() for line in shown.splitlines()[1:-1]] == listed[:10]
    return [line.partition(":")[0] for line in listed]


def test_all_are_listed_in_order_by_workers_and_from_the_cache(monkeypatch):
    monkeypatch.setattr(workers, "ALONE", 1)
    monkeypatch.setattr(workers, "cores", lambda: 2)
    monkeypatch.setattr(tokenising, "PART", 500)
    path = saved("a.jsonl", (b'{"question": "no", "answer": "a"}\noops\n' + ONE + b"\n") * 20)
    lines = [line for line in range(1, 61) if line % 3]
    first = tokens, [warning] = read(path, skip_bad_rows=True)
    assert warning.startswith("Skipped 40 bad rows:")
    assert lines_in_report(warning) == [f"a.jsonl, line {line}" for line in lines]
    with monkeypatch.context() as patch:
        patch.setattr(tokenising, "in_order", None)
        assert read(path, skip_bad_rows=True) == first

    monkeypatch.setattr(workers, "cores", lambda: 1)
    Path(warning.rpartition(" in ")[2]).unlink()
    for name in ("a.jsonl", "b.jsonl"):
        again, [warning] = read(path := path.rename(name), skip_bad_rows=True)
        assert (again, lines_in_report(warning)) == (tokens, [f"{name}, line {n}" for n in lines])


def test_they_are_listed_without_a_cache_too(tmp_path, monkeypatch):
    path = saved("a.jsonl", b"oops\n" * 11 + ONE)
    monkeypatch.setenv(token_cache.VARIABLE, str(path / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert len(lines_in_report(read(path, skip_bad_rows=True)[1][-1])) == 11


def test_many_bad_rows_take_little_memory(monkeypatch):
    monkeypatch.setattr(workers, "cores", lambda: 1)
    monkeypatch.setattr(tokenising, "PART", 2**13)
    few, many = (saved(f"{n}.jsonl", b"x\n" * n + ONE) for n in (2_000, 20_000))
    peaks = [peak_of(lambda path=path: read(path, skip_bad_rows=True)) for path in (few, many)]
    assert peaks[1] < peaks[0] + 18_000 * 20  # a row's line in the list has about 100 bytes


def test_the_first_good_row_can_be_asked_for():
    assert first_row(saved("a.jsonl", b'oops\n{"text": "a"}\noops'), None, True) == "a"
    assert first_row(saved("b.jsonl", b"oops"), None, True) is None
    with pytest.raises(GradgateError, match="line 1"):
        first_row(Path("a.jsonl"))
