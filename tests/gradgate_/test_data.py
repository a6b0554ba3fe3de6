import gzip
import re

import numpy as np
import pytest

from gradgate import GradgateError
from gradgate.formats.long_array import LongArray
from gradgate.tokenizer import ByteTokenizer, read_tokenizer
from gradgate.training.corpus import Corpus, read_stream
from gradgate.training.settings import Settings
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


def rows_at(corpus, steps, **settings):
    settings = Settings(**{"steps": 99, "batch_size": 2, "seq_len": 8, "lr": 1} | settings)
    batches = [batch for step in steps for batch in corpus.batches_at(step, settings)]
    for batch in batches:
        assert np.array_equal(batch.targets, (batch.input_ids + 1) % corpus.training.size)
    return np.concatenate([batch.input_ids for batch in batches])


def test_each_epoch_trains_every_token_once_and_none_of_the_tail():
    corpus = Corpus.split(LongArray.of(np.arange(100)), 20, 100, 8)
    first, second = np.split(rows_at(corpus, range(1, 11)), 2)
    assert sorted(first.flat) == sorted(second.flat) == list(range(80))
    assert not np.array_equal(first, second)


def test_the_order_depends_only_on_the_seed_and_the_step():
    corpus = Corpus.split(LongArray.of(np.arange(100)), 20, 100, 8)
    rows = rows_at(corpus, range(1, 13))
    assert np.array_equal(rows_at(corpus, [7]), rows[12:14])
    assert np.array_equal(rows_at(corpus, [1], batch_size=8, accumulation_steps=3), rows)
    assert not np.array_equal(rows_at(corpus, range(1, 13), seed=1), rows)


@pytest.mark.parametrize("held_out", [2, 17, 18, 33])
def test_held_out_batches_share_one_shape_and_score_each_token_once(held_out):
    corpus = Corpus.split(LongArray.of(np.arange(100)), held_out, 100, 8)
    batches = list(corpus.held_out_batches(Settings(steps=1, batch_size=2, seq_len=8, lr=1)))
    assert {batch.shape for batch in batches} == {(2, 8)}
    input_ids = np.concatenate([batch.input_ids[batch.targets >= 0] for batch in batches])
    targets = np.concatenate([batch.targets[batch.targets >= 0] for batch in batches])
    assert targets.tolist() == (input_ids + 1).tolist() == list(range(101 - held_out, 100))


@pytest.mark.parametrize(("size", "held_out"), [(1000, 50), (2_000_000, 65536)])
def test_the_default_tail(size, held_out):
    assert (
        Corpus.split(LongArray.of(np.zeros(size, np.int32)), None, 1, 8).held_out.size == held_out
    )
