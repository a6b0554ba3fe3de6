"""From a file of text, or of `text` rows, to one stream of tokens."""

import gzip
import re

import pytest

from gradgate import GradgateError
from gradgate.tokenization.tokenizer import ByteTokenizer, read_tokenizer
from gradgate.training.batches.corpus import read_stream
from tests.gradgate_.models import write_tokenizer

SAVED_AS = {
    "plain": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "joined with boms": lambda text: text.replace("\n", "\n\ufeff").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text[:-1].encode(),
    "final blank lines": lambda text: f"{text}\n\n".encode(),
}


def tokens_of(path, raw, tokenizer=None):
    path.write_bytes(raw)
    return read_stream([path], tokenizer or ByteTokenizer(), 256).read().tolist()


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_how_a_file_was_saved_does_not_change_its_tokens(tmp_path, save):
    text = "café\n\n 😀\n"
    assert tokens_of(tmp_path / "a.txt", save(text)) == list(text.encode())
    rows = '{"text": "é\\nb"}\n \n{"id": 2, "text": "c\u2028d"}\n'
    assert tokens_of(tmp_path / "a.JSONL", save(rows)) == list("é\nb\0c\u2028d\0".encode())


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        ("one\r\ncafé\r\n".encode("cp1252"), "line 2: byte 0xe9 is not valid UTF-8"),
        ("text".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        (gzip.compress(b"text", mtime=0)[:-9], "ends in the middle of its gzip data"),
    ],
)
def test_an_unreadable_file_is_named(tmp_path, raw, cause):
    with pytest.raises(GradgateError, match=rf"a\.txt.*{cause}"):
        tokens_of(tmp_path / "a.txt", raw)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"text": "cut', "not one whole JSON object (Unterminated string starting at column 10)"),
        ('{"body": "a"}', 'the row has the keys ["body"], but needs one of'),
        ('{"text": false}', '"text" is false, not a string'),
        ('{"text": "a", "text": "b"}', 'the key "text" appears twice'),
        ('{"text": "\\ud83d"}', '"text" holds "\\ud83d", half of a surrogate pair'),
        ('[{"text": "a"}]', "a JSON array starts here"),
        ('"a"', "the row is not an object"),
        pytest.param('{"a":' * 100_000, "the row is nested too deeply", id="deep"),
    ],
)
def test_a_bad_row_is_named_with_its_file_and_line(tmp_path, row, cause):
    with pytest.raises(GradgateError, match=re.escape(f"a.jsonl, line 3: {cause}")):
        tokens_of(tmp_path / "a.jsonl", f'{{"text": "fine"}}\n\n{row}\n'.encode())


def test_empty_rows_are_counted(tmp_path):
    with pytest.warns(UserWarning, match="Left out 1 of 2 rows"):
        assert tokens_of(tmp_path / "a.jsonl", b'{"text": ""}\n{"text": "a"}') == [97, 0]
    with pytest.raises(GradgateError, match="Every row"):
        tokens_of(tmp_path / "a.jsonl", b'{"text": ""}')


def test_a_tokenizer_ends_rows_with_its_own_token_and_never_truncates(tmp_path):
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    path = write_tokenizer(tmp_path / "t.json", ["?", "a", "b", "</s>"], truncation=truncation)
    rows = b'{"text": "a b a"}\n{"text": "b"}'
    assert tokens_of(tmp_path / "a.jsonl", rows, read_tokenizer(str(path))) == [1, 2, 1, 3, 2, 3]


def test_text_that_a_tokenizer_cannot_encode_is_an_error(tmp_path):
    tokenizer = read_tokenizer(str(write_tokenizer(tmp_path / "t.json", ["a"])))
    with pytest.raises(GradgateError, match="cannot encode"):
        tokenizer.encode("b")
