"""RWKV-LM's .bin and .idx."""

import json
import struct

import numpy as np
import pytest

from gradgate import GradgateError
from gradgate.formats.datasets.binidx import read_binidx
from gradgate.tokenization.tokenizer import read_tokenizer
from gradgate.training.batches.corpus import read_stream

DOCUMENTS = [[5, 6, 0], [], [7, 0], [100, 9, 8, 0]]


def write_binidx(stem, documents=DOCUMENTS, code=8, dtype="<u2"):
    sizes, count = np.array(list(map(len, documents)), "<i4"), len(documents)
    offsets = (sizes.cumsum(dtype="<i8") - sizes) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, count, count + 1)
    tables = (sizes, offsets, np.arange(count + 1, dtype="<i8"))
    stem.with_suffix(".idx").write_bytes(header + b"".join(map(np.ndarray.tobytes, tables)))
    np.array([n for ids in documents for n in ids], dtype).tofile(stem.with_suffix(".bin"))
    return stem.with_suffix(".idx")


def test_the_vector_is_read_and_its_texts_give_the_same_ids(vectors):
    expected = json.loads((vectors / "binidx" / "expected.json").read_text())
    documents = [document["ids"] for document in expected["documents"]]
    tokens = read_binidx(vectors / "binidx" / "docs.idx", 65536, 65536)
    assert tokens.size == expected["n_tokens"]
    assert tokens.read().tolist() == [n for ids in documents for n in ids]

    documents.remove([0])  # RWKV-LM keeps the end of an empty text
    with pytest.warns(UserWarning, match="Left out 1 of 8 rows"):
        ours = read_stream([vectors / "binidx" / "docs.jsonl"], read_tokenizer("world"), 65536)
    assert ours.read().tolist() == [n for ids in documents for n in ids]


@pytest.mark.parametrize(
    ("code", "dtype"), [(1, "u1"), (2, "i1"), (3, "<i2"), (4, "<i4"), (5, "<i8"), (8, "<u2")]
)
def test_every_type_of_integer_is_read(tmp_path, monkeypatch, code, dtype):
    monkeypatch.setattr("gradgate.formats.long_array.BLOCK", 3)
    tokens = read_binidx(write_binidx(tmp_path / "a", DOCUMENTS, code, dtype), 101, 101)
    assert tokens.read().tolist() == [5, 6, 0, 7, 0, 100, 9, 8, 0]


@pytest.mark.parametrize(
    ("suffix", "damage", "cause"),
    [
        (".bin", lambda raw: raw[:-1], "a.bin has 17 bytes, but .* describes 18"),
        (".bin", lambda raw: raw * 2, "a.bin has 36 bytes"),
        (".bin", lambda raw: b"version https://git-lfs", "Git LFS pointer"),
        (".bin", lambda raw: raw[:-2] + b"\0\1", "token 9: the id 256 is outside .*0 to 255"),
        (".idx", lambda raw: b"", "not an index"),
        (".idx", lambda raw: raw[:20], "ends within its header"),
        (".idx", lambda raw: raw[:-8], "its header calls for 122"),
        (".idx", lambda raw: raw[:9] + b"\2" + raw[10:], "version 2"),
        (".idx", lambda raw: raw[:17] + b"\6" + raw[18:], "6 is not the code"),
        (".idx", lambda raw: raw[:18] + b"\xff" * 8 + raw[26:], "its header calls for"),
        (".idx", lambda raw: raw[:34] + b"\4" + raw[35:], "do not follow one another"),
        (".idx", lambda raw: raw[:18] + bytes(16), "lists no tokens"),
    ],
)
def test_a_damaged_pair_is_refused(tmp_path, suffix, damage, cause):
    path = (index := write_binidx(tmp_path / "a")).with_suffix(suffix)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(GradgateError, match=cause):
        read_binidx(index, 256, 256)


def test_a_negative_id_is_refused(tmp_path):
    with pytest.raises(GradgateError, match="token 2: the id -100"):
        read_binidx(write_binidx(tmp_path / "a", [[1, -100]], 4, "<i4"), 256, 256)


def test_ids_that_only_the_model_knows_are_refused(tmp_path):
    with pytest.raises(GradgateError, match="ids up to 256, but the tokenizer only 256 tokens"):
        read_stream([write_binidx(tmp_path / "a", [[256, 1]])], read_tokenizer("bytes"), 65536)


def test_a_file_that_shrinks_during_a_run_is_named(tmp_path):
    tokens = read_binidx(write_binidx(tmp_path / "a"), 256, 256)
    (tmp_path / "a.bin").write_bytes(b"ab")
    with pytest.raises(GradgateError, match=r"a\.bin was cut short"):
        tokens.read()
