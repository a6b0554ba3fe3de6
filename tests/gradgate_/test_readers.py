"""Every format, however it was saved, gives the rows that clean JSONL gives."""

import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
import re
import sys
import tarfile
from collections import deque

import pytest

from gradgate import GradgateError
from gradgate.data.rows.columns import parse_columns
from gradgate.data.rows.files import kind_of
from gradgate.data.rows.reading import read_rows
from gradgate.formats import compression, row
from gradgate.formats.text import read_text, text_pieces
from tests.gradgate_.allocations import peak_of
from tests.gradgate_.chats import messages

pytestmark = pytest.mark.filterwarnings("error")

PAIRS = [("One, two; three", 'Say "4"\n\nor\t5'), (" café 😀", "a\u2028b|c")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
TURNS = [messages("user", question, "assistant", answer) for question, answer in PAIRS]
PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": compression.zstd.compress,
}


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(
        [rows[0], *(each.values() for each in rows)]
    )
    return text.getvalue()


def parquet(rows, schema=None, **options):
    pyarrow, file = pytest.importorskip("pyarrow"), io.BytesIO()
    write = pytest.importorskip("pyarrow.parquet").write_table
    write(pyarrow.Table.from_pylist(rows, schema), file, **options)
    return file.getvalue()


FORMATS = {
    "jsonl": lambda rows: "".join(json.dumps(each) + "\n" for each in rows).encode(),
    "json": lambda rows: json.dumps(rows, indent=1).encode(),
    "csv": lambda rows: table(rows).encode(),
    "tsv": lambda rows: table(rows, delimiter="\t").encode(),
    "parquet": parquet,
}


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def rows_of(path, columns=None):
    return [found for _, found in read_rows(path, parse_columns(columns))]


def turns_of(path, columns=None):
    return [found.messages for found in rows_of(path, columns)]


@pytest.mark.parametrize("packer", PACKERS)
@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_gives_the_same_rows_compressed_or_not(saved, kind, packer):
    content, pack = FORMATS[kind](ROWS), PACKERS[packer]
    path = saved(f"a.{kind.upper()}{packer}", pack(content[:9]) + pack(content[9:]))  # as by cat
    assert [each.messages for each in pickle.loads(pickle.dumps(rows_of(path)))] == TURNS


@pytest.mark.parametrize("packer", [".gz", ".bz2", ".xz", ".zst"])
def test_a_cut_or_damaged_archive_is_never_taken_for_a_shorter_one(saved, packer):
    packed = PACKERS[packer](b"some text " * 50)
    with pytest.raises(GradgateError, match="ends in the middle of its"):
        read_text(saved("a.txt", packed[:-3]))
    with pytest.raises(GradgateError, match=r"Cannot unpack|ends in the middle of its"):
        read_text(saved("a.txt", packed[:10] + b"\xff" * 20 + packed[30:]))


def test_the_content_tells_the_compression_and_the_name_does_not(saved):
    assert read_text(saved("unpacked by a browser.txt.gz", "text")) == "text"
    assert read_text(saved("a.txt", "BZh is text")) == "BZh is text"
    skipped_frame = b"\x50\x2a\x4d\x18\4\0\0\0size"  # as pzstd writes first
    assert read_text(saved("a.txt", skipped_frame + PACKERS[".zst"](b"text"))) == "text"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("block", [16, 17, 19, 23])
def test_it_does_not_matter_where_the_blocks_end(saved, monkeypatch, encoding, block):
    monkeypatch.setattr("gradgate.formats.text.BLOCK", block)

    def as_saved(name, text):
        return saved(name, text.replace("\n", "\r\n").encode(encoding))

    text = "".join("😀" * n + "\n" * n + "é" for n in range(12))
    path = as_saved("a.txt", text.replace("\n", "\n\ufeff") + "\n" * 30)
    assert "".join(text_pieces(path)) == text + "\n"
    rows = [each | {"id": [True, None, -1.5e-9, float("-inf")]} for each in ROWS] * 9
    for kind in ("jsonl", "json", "csv"):
        assert turns_of(as_saved(f"a.{kind}", FORMATS[kind](rows).decode())) == TURNS * 9


@pytest.mark.parametrize("block", range(16, 24))
def test_a_late_fault_has_its_line_and_column(saved, monkeypatch, block):
    monkeypatch.setattr("gradgate.formats.text.BLOCK", block)
    for byte, cause in {b"\xe9": "byte 0xe9 is not", b"\0": "there is a zero byte"}.items():
        with pytest.raises(GradgateError, match=f"line 21: {cause}"):
            read_text(saved("a.txt", b"ab\r" * 10 + b"ab\r\n" * 10 + byte + b"."))
    with pytest.raises(GradgateError, match=r"line 2: .*Expecting value at column 127\)"):
        rows_of(saved("a.json", "[\n" + '{"text":"a"},' * 9 + '{"text": oops}]'))


@pytest.mark.parametrize("bad", [b"\x00\xd8a\0", b"a"], ids=["half a pair", "half a unit"])
def test_broken_utf_16_is_refused_with_its_line(saved, bad):
    path = saved("a.csv", "text\r\na\r\nb".encode("utf-16") + bad)
    with pytest.raises(GradgateError, match=f"line 3: byte {bad[0]:#04x} is not valid UTF-16LE"):
        rows_of(path)


def test_what_is_not_text_is_named(saved):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.add(saved("a.txt", "text"), "a.txt")
    for content, cause in {
        archive.getvalue(): "a tar archive",
        b"PK\x03\x04": "a zip file or a workbook",
        b"PAR1\x15\x04": "a Parquet file; end its name",
        b"version https://git-lfs.github.com/spec/v1\n": "only a Git LFS pointer",
    }.items():
        with pytest.raises(GradgateError, match=cause):
            read_text(saved("a", content))


SHEETS = {
    "semicolons": table(ROWS, delimiter=";"),
    "bars": table(ROWS, delimiter="|"),
    "tabs": table(ROWS, delimiter="\t"),
    "sep": "sep=:\n" + table(ROWS, delimiter=":"),
    "all quoted": table(ROWS, quoting=csv.QUOTE_ALL),
    "spaced": table(ROWS, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "blank lines": "\n,\n" + table(ROWS).replace("answer\n", "answer\n\n  \n") + "\n\n",
    "other case": table(ROWS).replace("question,answer", " Question,ANSWER "),
    "empty columns": table([{**each, "": "", " ": ""} for each in ROWS]),
}


@pytest.mark.parametrize("text", SHEETS.values(), ids=SHEETS)
def test_how_a_sheet_was_saved_does_not_matter(saved, text):
    assert turns_of(saved("a.csv", text)) == TURNS


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("Text;\nMade in May, by me;\n;\n" + SHEETS["semicolons"], "2 lines above the header"),
        (table(ROWS[:1]) + table(ROWS[1:]), r"the header of .* where it recurs \(1×\)"),
        (table(ROWS) + ",\n,\n", "2 of 4 rows"),
    ],
)
def test_what_a_sheet_has_besides_its_rows_is_counted(saved, text, warning):
    with pytest.warns(UserWarning, match=f"Left out {warning}"):
        assert turns_of(saved("a.csv", text)) == TURNS


@pytest.mark.parametrize("name", ["a.txt", "a", "a.dat.gz"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "tsv"])
def test_rows_are_read_as_rows_under_the_name_of_a_text(saved, name, encoding, kind):
    path = saved(name, FORMATS[kind](ROWS).decode().encode(encoding))
    assert (kind_of(path), turns_of(path)) == ("rows", TURNS)


def test_notepads_suffix_hides_no_format(saved):
    assert turns_of(saved("a.csv.txt", "Q,A\na,b"), "question=Q,answer=A") == [
        messages("user", "a", "assistant", "b")
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "Question, answer, and so on until the evening came.\nThen, at last, rest."),
        ("a.txt", "Text\nOnce, long ago"),
        ("a.txt", '{"targets": ["es5"]}'),
        ("a.txt", '{"text": is how it starts'),
        ("a.txt", "| question | answer |\n|---|---|"),
        ("a.md", "question | answer\n---|---"),
    ],
)
def test_a_text_that_only_resembles_rows_stays_a_text(saved, name, text):
    assert kind_of(saved(name, text)) == "text"


def test_a_header_that_recurs_in_other_letters_is_no_row(saved):
    with pytest.warns(UserWarning, match="where it recurs"):
        assert turns_of(saved("a.csv", f"Question,Answer\n{table(ROWS)}")) == TURNS


def test_a_stray_quote_that_joins_rows_of_tsv_is_refused(saved):
    with pytest.raises(GradgateError, match="line 3: quotes join lines that each look like a row"):
        rows_of(saved("a.tsv", 'question\tanswer\na\tb\n"Open\tc\nd\te\n5 by 7"\tf\n'))
    code = saved("a.tsv", 'question\tanswer\na\t"def f():\n\tpass"\n')
    assert turns_of(code) == [messages("user", "a", "assistant", "def f():\n\tpass")]


def test_an_empty_prompt_is_reported(saved):
    with pytest.warns(UserWarning, match="line 3 and 1 more: a prompt is empty"):
        assert len(rows_of(saved("a.csv", "question,answer\na,b\n ,d\n,c\n"))) == 3


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_a_row_of_nulls_is_as_empty_as_one_of_empty_cells(saved, kind):
    with pytest.warns(UserWarning, match="Left out 1 of 3 rows"):
        assert turns_of(saved(f"a.{kind}", FORMATS[kind]([*ROWS, dict.fromkeys(ROWS[0])]))) == TURNS


def test_half_a_row_is_not_empty_for_another_kinds_empty_key(saved):
    half = {"messages": [], "question": "a", "answer": None, "text": ""}
    with pytest.raises(GradgateError, match='line 3: "answer" is null'):
        rows_of(saved("a.jsonl", FORMATS["jsonl"]([*ROWS, half])))


def test_parts_may_be_typed_as_in_openais_responses(saved):
    parts = ([{"type": f"{side}_text", "text": side}] for side in ("input", "output"))
    turns = messages("user", next(parts), "assistant", next(parts))
    found = turns_of(saved("a.jsonl", json.dumps({"messages": turns})))
    assert found == [messages("user", "input", "assistant", "output")]


def test_a_single_column_keeps_its_commas(saved):
    assert rows_of(saved("a.csv", 'text\na, b; c\n"d\n""e"""\n')) == ["a, b; c", 'd\n"e"']


def test_cells_hold_json_and_a_sheet_may_mix_kinds(saved):
    rows = [
        {"messages": TURNS[0], "tools": [{"name": "f"}], "chat_template_kwargs": {"a": 1}},
        {"prompt": TURNS[1][:1], "completion": TURNS[1][1:]},
        {"prompt": "List one", "completion": '[{"a": 1}]'},
        {"instruction": "c", "output": "d", "history": [["a", "b"]], "images": []},
        {"text": "[1]"},
    ]
    empty = {key: "" for each in rows for key in each}
    cells = [{k: v if isinstance(v, str) else json.dumps(v) for k, v in r.items()} for r in rows]
    sheet = saved("a.csv", table([empty | each for each in cells]))
    assert rows_of(sheet) == rows_of(saved("a.jsonl", FORMATS["jsonl"](rows)))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('question,answer\n"a\nb",c\nd,e,f\n', "line 4: the row has 3 cells, but the header 2"),
        ("question,answer\na\nb,c\n", "line 2: the row has 1 cell, but the header 2"),
        ('question,answer\na,"b\nc,d\n', "line 2: a quote is never closed"),
        ('question\tanswer\n"Hi" I said\tb\n', "line 2: a quote ends inside a cell"),
        ("question,answer,Answer\na,b,c\n", 'the key "answer" appears twice'),
        ("Title\nQ;A\na;b\n", 'line 2: the header has the names ["Q", "A"], but needs one of'),
        ("type,body\ntext,Hi\ntext,Ho\n", 'line 1: the header has the names ["type", "body"]'),
        ("\n" * 20 + "text\na\n", "has no header in its first 20 lines"),
        ("question,answer,label\na,b,FALSE\n", 'line 2: "label" marks this reply as one to avoid'),
        (table([{"messages": TURNS[0]}]), "it looks like Python's repr"),
        ("question,answer\n", "holds no rows"),
    ],
)
def test_a_broken_sheet_is_named(saved, text, cause):
    with pytest.raises(GradgateError, match=re.escape(cause)):
        rows_of(saved("a.csv", text))


@pytest.mark.parametrize("kind", FORMATS)
def test_columns_name_the_parts(saved, kind):
    path = saved(f"a.{kind}", FORMATS[kind]([{"Q": q, "text": a, "id": 1} for q, a in PAIRS]))
    assert turns_of(path, "Prompt = q, completion=text") == TURNS
    assert rows_of(path, "text=Q") == [question for question, _ in PAIRS]
    with pytest.raises(GradgateError, match=r'\["Q", "text", "id"\], but .* needs body'):
        rows_of(path, "text=body")
    with pytest.raises(GradgateError, match=r'--columns names \["rules"\], which no row'):
        rows_of(path, "question=Q,answer=text,system=rules")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Q=prompt", "needs PART=NAME"),
        ("text", "needs PART=NAME"),
        ("text=a,text=b", "two columns for text"),
        ("prompt=a,answer=b", "prompt and answer, which no one kind of row has"),
    ],
)
def test_bad_columns_are_refused(text, cause):
    with pytest.raises(GradgateError, match=cause):
        parse_columns(text)


def calling(**arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    reply = {"role": "assistant", "content": [{"type": "text", "text": "Ho"}], "tool_calls": [call]}
    return {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, reply]}


def test_letter_case_matters_only_in_the_users_own_keys(saved):
    clean = json.dumps(calling(Name="a"))
    shouted = re.sub(r'"[a-z_]{4,}"', lambda word: word[0].upper(), clean)
    one, other = rows_of(saved("a.jsonl", f"{clean}\n{shouted}"))
    assert one == other
    assert one.replies[0]["tool_calls"][0]["function"]["arguments"] == {"Name": "a"}


def test_the_nulls_that_pad_parquets_structs_are_dropped(saved):
    rows = [calling(city="Oslo"), calling(days=[1, 2]), {"messages": None, "text": "a"}]
    padded = [{"text": None} | each for each in rows]
    expected = rows_of(saved("a.jsonl", FORMATS["jsonl"](rows)))
    assert rows_of(saved("a.parquet", parquet(padded, row_group_size=2))) == expected


def test_a_null_argument_survives_parquet_in_a_string_of_json(saved):
    turns = messages("user", "Hi", "assistant", "")
    turns[1]["tool_calls"] = [{"name": "f", "arguments": '{"b": null, "a": 1}'}]
    [(_, reply)] = turns_of(saved("a.parquet", parquet([{"messages": turns}])))
    assert [*reply["tool_calls"][0]["function"]["arguments"].items()] == [("b", None), ("a", 1)]


def test_parquets_other_ways_to_store_turns(saved):
    pyarrow = pytest.importorskip("pyarrow")
    lists = [{"messages": {"role": ["user", "assistant"], "content": list(p)}} for p in PAIRS]
    assert turns_of(saved("a.parquet", parquet(lists))) == TURNS
    maps = pyarrow.schema({"messages": pyarrow.list_(pyarrow.map_("string", "binary"))})
    assert turns_of(saved("a.parquet", parquet([{"messages": t} for t in TURNS], maps))) == TURNS


def test_a_bad_parquet_file_is_named(saved, monkeypatch):
    content = parquet([*ROWS * 20, {"question": "a", "answer": None}], row_group_size=19)
    for broken, cause in {
        content: 'a.parquet, row 41: "answer" is null',
        content[:-20]: "a.parquet as Parquet",
        b"text": "is not a Parquet file",
        parquet([{"text": b"\xff"}]): 'row 1: "text" is .*, not a string',
    }.items():
        with pytest.raises(GradgateError, match=cause):
            rows_of(saved("a.parquet", broken))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(GradgateError, match="install gradgate's extra parquet"):
        rows_of(saved("a.parquet", content))


@pytest.mark.parametrize("kind", FORMATS)
def test_the_limit_is_on_a_row_and_not_on_the_file(saved, monkeypatch, kind):
    monkeypatch.setattr(row, "LONGEST", 1000)
    rows = [{"text": "a\n" * 300}] * 20
    assert len(rows_of(saved(f"a.{kind}", FORMATS[kind](rows)))) == 20
    with pytest.raises(GradgateError, match="the row is longer than 1,000"):
        rows_of(saved(f"a.{kind}", FORMATS[kind]([*rows, {"text": "a\n" * 501}])))


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv"])
def test_a_rows_values_are_limited_but_not_its_texts_commas(saved, monkeypatch, kind):
    monkeypatch.setattr(row, "MOST_VALUES", 50)

    def content(*all_turns):
        cell = json.dumps if kind == "csv" else list
        return FORMATS[kind]([{"messages": cell(turns)} for turns in all_turns])

    turns = messages("user", '\\"[{,' * 99, "assistant", "a\\")
    assert turns_of(saved(f"a.{kind}", content(*[turns] * 20))) == [turns] * 20
    with pytest.raises(GradgateError, match="the row has more than 50 values"):
        rows_of(saved(f"a.{kind}", content(turns, turns * 20)))


def test_an_open_quote_takes_only_so_many_lines(saved, monkeypatch):
    monkeypatch.setattr("gradgate.formats.datasets.table.MOST_LINES", 3)
    with pytest.raises(GradgateError, match="line 5: the row is longer than 3 lines"):
        rows_of(saved("a.csv", 'text\n"a\nb\nc"\n"' + "d\n" * 9))


@pytest.mark.parametrize(
    ("name", "start", "repeated", "end"),
    [
        ("a.txt", "", "a", ""),
        ("a.txt", "a", "\n", "b"),
        ("a.json", '[{"text": "a"}', ',{"text": "' + "a" * 999 + '"}', "]"),
        ("a.jsonl", '{"text": "a"}\n', " \n", ""),
        ("a.csv", "text\n", "a" * 999 + "\n", ""),
        ("a.json", '[{"text": "', "a", None),
        ("a.json", '[{"text": [', "{},", None),
        ("a.jsonl", '{"text": "', "a", None),
        ("a.csv", 'text\n"', "a\n", None),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bomb_is_read_or_refused_in_little_memory(saved, monkeypatch, name, start, repeated, end):
    monkeypatch.setattr("gradgate.formats.text.BLOCK", 2**14)
    monkeypatch.setattr(row, "LONGEST", 2**15)
    monkeypatch.setattr(row, "MOST_VALUES", 2**12)
    text = start + repeated * (2**23 // len(repeated)) + (end or "")
    path = saved(name, gzip.compress(text.encode(), 1))
    items = text_pieces(path) if name == "a.txt" else read_rows(path)

    def read():
        if end is None:
            with pytest.raises(GradgateError, match=r"the row (is longer|has more) than"):
                deque(items, 0)
        else:
            deque(items, 0)

    assert peak_of(read) < len(text) / 3
