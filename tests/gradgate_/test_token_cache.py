"""Tokenising once, on several cores, into a cache that nothing can spoil."""

import os
import signal
import subprocess
import sys
import warnings

import numpy as np
import pytest

from gradgate import GradgateError, progress_line
from gradgate.data.chat.chat import Chat
from gradgate.data.chat.sandbox import Template
from gradgate.data.tokens import token_cache as cache
from gradgate.data.tokens import tokenising, workers
from gradgate.data.tokens.examples import read_examples
from gradgate.tokenization.tokenizer import ByteTokenizer
from gradgate.training.batches.corpus import read_stream
from tests.gradgate_.allocations import peak_of
from tests.gradgate_.chats import END, THINKING, tokenizer, write_rows
from tests.gradgate_.models import CHATML

ROWS = [{"question": f"q{n}", "answer": "a" * (1 + n % 7), "other": "b"} for n in range(40)]
BYTE = np.dtype(np.uint8)


@pytest.fixture
def rows(tmp_path):
    long = {"question": "q" * 99, "answer": END}
    return write_rows(tmp_path / "a.jsonl", *ROWS, {"text": ""}, long, long)


@pytest.fixture
def readings(monkeypatch):
    """Grows by one whenever data is really tokenised."""
    calls, in_order = [], tokenising.in_order
    monkeypatch.setattr(tokenising, "in_order", lambda *a: calls.append(1) or in_order(*a))
    return calls


@pytest.fixture
def parallel(monkeypatch):
    """Two workers take all jobs but the first, and the jobs are small."""
    monkeypatch.setattr(workers, "ALONE", 1)
    monkeypatch.setattr(workers, "cores", lambda: 2)
    monkeypatch.setattr(tokenising, "PART", 300)


def read(path, template=CHATML, bos=False, seq_len=64, columns=None):
    """The examples, their counts and the warnings."""
    vocabulary = tokenizer(bos)
    with warnings.catch_warnings(record=True, action="always") as caught:
        chat = Chat(vocabulary, {"default": template})
        found = read_examples([path], vocabulary, chat, seq_len, columns)
    examples = [(ids.tolist(), trained.tolist()) for ids, trained in found]
    return examples, found.dropped, found.digest, [str(warning.message) for warning in caught]


def test_a_second_reading_repeats_the_first_under_any_name_and_length(rows, readings):
    *first, said = read(rows)
    assert (first[1], len(said)) == (2, 3)
    assert read(rows) == (*first, said)
    moved = rows.rename(rows.with_name("b.JSONL"))
    assert read(moved) == (*first, [line.replace("a.jsonl", "b.JSONL") for line in said])
    assert read(moved, seq_len=200)[1] == 0
    assert len(readings) == 1


def test_whatever_changes_the_tokens_is_in_the_key(rows, readings, monkeypatch):
    read(rows)
    read(rows, template=THINKING)
    read(rows, bos=True)
    before = rows.stat()
    rows.write_text(rows.read_text().replace("q1", "Q1"))
    os.utime(rows, ns=(before.st_atime_ns, before.st_mtime_ns))
    read(rows)
    read(write_rows(rows, *ROWS))
    read(rows, columns={"answer": "other"})
    monkeypatch.setattr(tokenising, "_code", lambda: ["another version"])
    read(rows)
    assert len(readings) == 7


@pytest.mark.parametrize(
    "damage", [lambda raw: b"", lambda raw: raw[:-9], lambda raw: bytes([raw[0] ^ 4]) + raw[1:]]
)
def test_a_damaged_entry_is_made_again(rows, token_cache, damage):
    *first, said = read(rows)
    (entry,) = token_cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    warning = f"The cached tokens in {entry} are damaged, and made again."
    assert read(rows) == (*first, [warning, *said])
    assert read(rows) == (*first, said)


def test_two_runs_may_write_one_entry_at_once_and_outlive_it(token_cache):
    key, ones, both = "a" * 32, np.ones(3, BYTE), []

    def interrupted():
        yield ones
        both.append(cache.write_entry(key, BYTE, [ones, ones], {}))
        assert len(list(token_cache.glob("*.partial"))) == 1  # ours was not taken for a dead one
        yield ones

    both += [cache.write_entry(key, BYTE, interrupted(), {}), cache.find_entry(key, BYTE)]
    (entry,) = token_cache.iterdir()
    entry.unlink()
    assert [each.tokens.read().tolist() for each in both] == [[1] * 6] * 3


def test_the_entries_used_longest_ago_go_and_no_other_file(token_cache, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 350)
    monkeypatch.setattr(cache, "ALWAYS_KEPT", 1)

    def write(name, size):
        cache.write_entry(name * 32, BYTE, [np.ones(size, BYTE)], {})
        os.utime(token_cache / f"{name * 32}.tokens", (int(name), int(name)))
        return "".join(sorted(path.name[0] for path in token_cache.iterdir()))

    assert [write(name, 100) for name in "123"] == ["1", "12", "123"]
    (token_cache / "mine.tokens").write_bytes(bytes(999))
    cache.find_entry("1" * 32, BYTE)
    assert write("4", 100) == "134m"
    os.utime(token_cache / f"{'1' * 32}.tokens", (1, 1))
    assert write("5", 999) == "5m"


def test_a_cache_that_cannot_be_made_costs_a_warning_with_a_remedy(rows, monkeypatch):
    *first, said = read(rows)
    monkeypatch.setenv(cache.VARIABLE, str(rows / "cache"))
    *again, (warning, *rest) = read(rows)
    assert (again, rest) == (first, said)
    assert "Not a directory); set GRADGATE_TOKEN_CACHE to a folder" in warning


def test_a_full_disk_is_an_error_with_a_remedy_and_leaves_nothing(rows, token_cache, monkeypatch):
    def full(*_):
        yield np.ones(1, np.uint16), tokenising.Findings()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(tokenising, "in_order", full)
    with pytest.raises(GradgateError, match="No space left on device; set GRADGATE_TOKEN_CACHE"):
        read(rows)
    assert not list(token_cache.iterdir())


def test_a_file_that_changes_while_it_is_read_is_not_cached(rows, token_cache, monkeypatch):
    in_order = tokenising.in_order
    monkeypatch.setattr(tokenising, "in_order", lambda *a: write_rows(rows, *ROWS) and in_order(*a))
    with pytest.raises(GradgateError, match="changed while it was being read"):
        read(rows)
    assert not list(token_cache.iterdir())


def test_workers_give_the_same_tokens_and_warnings_and_small_files_start_none(
    rows, request, monkeypatch
):
    Template("", "", {})  # the template's own process is not counted
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(1) or popen(*a, **k))
    alone = read(rows)
    assert not started
    request.getfixturevalue("parallel")
    monkeypatch.setenv(cache.VARIABLE, str(rows.with_name("other")))
    assert (read(rows), len(started)) == (alone, 2)


def test_workers_report_the_first_bad_row(tmp_path, parallel):
    rows = [*ROWS[:20], {"question": "bad", "answer": "a"}, *ROWS[:5], {"answer": "alone"}]
    picky = "{{ raise_exception('no') if messages[0].content == 'bad' }}" + CHATML
    with pytest.raises(GradgateError, match=r"a\.jsonl, line 21: the chat template fails"):
        read(write_rows(tmp_path / "a.jsonl", *rows), picky)


def test_a_worker_imports_no_reader_of_models(pytestconfig):
    script = "import sys; from gradgate.data.tokens import encoding, workers; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath)
    assert not {"h5py", "ml_dtypes", "safetensors"} & set(modules.decode().split())


def test_a_worker_that_dies_is_an_error(parallel):
    with pytest.raises(GradgateError, match="ended with status -9"):
        list(workers.in_order(signal.raise_signal, [signal.SIGCHLD, signal.SIGKILL]))


STALLED = """
import itertools, time, numpy as np
from gradgate.data.tokens import token_cache
from gradgate.data.tokens import workers
workers.ALONE, workers.cores = 0, lambda: 2
def blocks():
    for _ in workers.in_order(abs, itertools.count()):
        yield np.ones(9999, "u1")
        print(flush=True)
        time.sleep(600)
token_cache.write_entry("a" * 32, np.dtype("u1"), blocks(), {})
"""


def test_a_kill_leaves_no_worker_and_no_entry(token_cache, pytestconfig):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", STALLED], cwd=pytestconfig.rootpath, **pipes
    ) as run:
        run.stdout.readline()
        run.kill()
        assert run.communicate(timeout=60)[1] == b""  # stderr stays open while any worker lives
    assert [path.suffix for path in token_cache.iterdir()] == [".partial"]
    assert cache.find_entry("a" * 32, BYTE) is None
    cache.write_entry("b" * 32, BYTE, [], {})
    assert [path.suffix for path in token_cache.iterdir()] == [".tokens"]


def test_memory_does_not_grow_with_a_text(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "cores", lambda: 1)

    def peak(megabytes):
        (path := tmp_path / "a.txt").write_bytes(b"a few words\n" * (megabytes * 10**6 // 12))
        return peak_of(lambda: read_stream([path], ByteTokenizer(), 256).digest("<u4"))

    assert peak(5) + 2**20 > peak(25)


def test_progress_is_shown_only_on_a_terminal_and_then_wiped(verse, capsys, monkeypatch):
    monkeypatch.setattr(progress_line, "EVERY", 0)
    list(progress_line.with_progress(["ab"], "Reading", 2))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    read_stream([verse], ByteTokenizer(), 256)
    assert capsys.readouterr().err.endswith("verse.txt: 1,380 tokens\x1b[K\r\x1b[K")
