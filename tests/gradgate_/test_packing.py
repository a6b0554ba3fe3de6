"""Several examples to a row: what each epoch holds, and that none of them sees another."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gradgate.backends import Backend
from gradgate.formats.long_array import LongArray
from gradgate.models import Source, read_description
from gradgate.oracle.spec.batch import IGNORED
from gradgate.tokenization.tokenizer import ByteTokenizer, tokenizer_for
from gradgate.training.batches.corpus import Corpus
from gradgate.training.planning.reader import Reader
from tests.gradgate_.chats import write_rows
from tests.gradgate_.example_sets import example, example_set, settings
from tests.gradgate_.models import QWEN3, RWKV7, RWKVX, SMOLLM2, random_weights
from tests.gradgate_.runs import assert_same_steps, metrics
from tests.gradgate_.torch_files import write_pth

SPARSE = replace(RWKVX, chunk=4, top_k=1)
ROWS = [{"prompt": "p" * (1 + n % 5), "completion": "c" * (1 + 3 * n % 11)} for n in range(12)]


def numbered(count=200, **options):
    """Example n is 2 to 21 times the token n."""
    return example_set([example([n] * (2 + n % 20)) for n in range(count)], 64, **options)


def rows_of(batches):
    """Each row's examples, which must be whole."""
    rows = []
    for batch in batches:
        for targets, positions in zip(batch.targets, batch.positions, strict=True):
            pieces = np.split(targets, np.flatnonzero(positions == 0)[1:])
            if kept := [p[p != IGNORED].tolist() for p in pieces if p[0] != IGNORED]:
                assert kept == [[piece[0]] * (1 + piece[0] % 20) for piece in kept]
                rows.append(tuple(piece[0] for piece in kept))
    return rows


def steps_of(data, epoch, **given):
    chosen = settings(batch_size=3, accumulation_steps=2, **given)
    steps = data.steps_per_epoch(chosen)
    return [rows_of(data.batches_at(epoch * steps + n + 1, chosen)) for n in range(steps)]


def flat(steps):
    return [n for step in steps for row in step for n in row]


@pytest.mark.parametrize("shard", [2**14, 48])
@pytest.mark.parametrize("packed", [True, False])
def test_an_epoch_holds_each_example_once_and_whole_in_a_new_order(monkeypatch, shard, packed):
    monkeypatch.setattr("gradgate.training.batches.example_set.SHUFFLE_SHARD", shard)
    data = numbered(packed=packed)
    second, first = steps_of(data, 1), steps_of(data, 0)
    assert sorted(flat(first)) == sorted(flat(second)) == [*range(200)]
    assert sorted(flat([rows_of(data.each_once(3))])) == [*range(200)]
    assert {len(step) for step in first[:-1]} == {6}
    assert steps_of(numbered(packed=packed), 1) == second != first != steps_of(data, 0, seed=1)
    apart = steps_of(replace(data, padded=False), 1)
    assert [sorted(flat([step])) for step in apart] == [sorted(flat([step])) for step in second]


def test_examples_get_other_neighbours_each_epoch():
    data = numbered(packed=True)
    first, second = ({row for step in steps_of(data, n) for row in step} for n in (0, 1))
    assert len(first & second) < len(first) / 4


def test_a_stream_in_many_shards_still_trains_each_token_once_an_epoch(monkeypatch):
    monkeypatch.setattr("gradgate.training.batches.corpus.SHUFFLE_SHARD", 5)
    corpus = Corpus.split(LongArray.of(np.arange(92)), 0, 92, 4)
    batches = [corpus.batches_at(n, settings(batch_size=2, seq_len=4))[0] for n in range(1, 24)]
    first, second = np.split(np.concatenate([batch.input_ids for batch in batches]), 2)
    assert sorted(first.flat) == sorted(second.flat) == [*range(92)]
    assert not np.array_equal(first, second)


def test_packed_batches_have_one_shape_and_the_share_is_theirs():
    data = numbered(packed=True)
    batches = list(data.each_once(5))
    assert {batch.shape for batch in batches} == data.shapes(5) == {(5, 64)}
    assert data.real_share(5) == sum(batch.trained for batch in batches) / (len(batches) * 320)
    assert replace(data, seq_len=10**6).shapes(5) == {(1, 3072)}  # for its 2,100 tokens


@pytest.mark.parametrize("backend", ["cpu", "emulated"])
@pytest.mark.parametrize("config", [SPARSE, QWEN3], ids=["rwkvx", "qwen3"])
def test_an_example_sees_nothing_of_the_one_before_it(request, tmp_path, config, backend):
    runtime = request.getfixturevalue("emulator") if backend == "emulated" else None
    engine = Backend("strict", runtime).engine(config, random_weights(config))
    reader = Reader(Source(config, {}), ByteTokenizer())

    def batch_of(*texts):
        rows = [{"prompt": text[0], "completion": text[1:]} for text in texts]
        (batch,) = reader.read([write_rows(tmp_path / "a.jsonl", *rows)], 64).each_once(1)
        return batch

    b = "Both see five blocks."
    alone = engine.logits(batch_of(b))[0, : len(b)]
    for a in ("A first", "Its change."):
        batch = batch_of(a, b)
        assert bytes(batch.input_ids[0].tolist()).startswith((a + b).encode())
        assert batch.targets[0, len(a) - 1] == 0  # its own end, and not the B
        packed = engine.logits(batch)[0, len(a) :][: len(b)]
        assert np.abs(packed - alone).max() < 1e-4 * np.abs(alone).max()
    leaking = engine.logits(replace(batch, positions=np.arange(64, dtype=np.int32)[None]))
    assert np.abs(leaking[0, len(a) :][: len(b)] - alone).max() > 0.1 * np.abs(alone).max()


@pytest.fixture
def run(cli, qwen3, pth, tmp_path):
    write_rows(tmp_path / "a.jsonl", *ROWS)
    write_pth(tmp_path / "rwkv7.pth", random_weights(RWKV7))
    return lambda flags: cli("train", "--data", "a.jsonl", "--backend", "cpu", *flags.split())


@pytest.mark.parametrize(
    "model",
    [
        "qwen3 --seq-len 100",
        "model.pth --chunk 4 --top-k 1 --seq-len 30",
        "rwkv7.pth --segment 16 --seq-len 30",
    ],
)
def test_the_kernels_take_the_steps_of_the_oracle_which_keeps_examples_apart(run, model):
    flags = f"--model {model} --batch-size 2 --lr 1e-3 --precision strict --eval-data b.jsonl"
    flags += " --pack"
    write_rows(Path("b.jsonl"), *(row | {"prompt": "q"} for row in ROWS))
    run(f"{flags} --out run")
    done = run(f"{flags} --backend emulated --out kernels")
    assert (done.status, done.err, 1 < len(metrics()) < 6) == (0, "", True)
    assert_same_steps("kernels", "run", rel=1e-3)


def test_the_summary_gives_the_share_and_says_when_few_steps_are_left(run):
    said = "Packed into 1 row; 78.1% of the positions are real tokens. That leaves only 1 step an "
    assert f"{said}epoch; --no-pack gives 3\n" in run("--model model.pth --pack --out a").out
    assert "Packed" not in run("--model model.pth --out b --no-pack").out
    assert [len(metrics(out)) for out in "ab"] == [1, 3]
    write_rows(Path("a.jsonl"), *ROWS * 6)
    many = run("--model model.pth --out c --pack --seq-len 16 --batch-size 1 --steps 1").out
    assert re.search(r"Packed into \d+ rows; [\d.]+% of the positions are real tokens\n", many)


def test_a_learnt_state_is_never_packed(run):
    flags = "--model rwkv7.pth --train-only state"
    assert "Packed" not in run(f"{flags} --out run").out
    assert len(metrics()) == 3
    assert "--pack does not go with a learnt" in run(f"{flags} --pack --out other").err


def test_gsm8k_fills_nine_tenths_of_its_rows(data_folder):
    source = read_description(SMOLLM2)
    reader = Reader(source, tokenizer_for(source, None))
    data, chosen = reader.read([data_folder / "gsm8k-train.jsonl"], 2048), settings(batch_size=4)
    steps = range(1, data.steps_per_epoch(chosen) + 1)
    ids = np.concatenate([data.batches_at(step, chosen)[0].input_ids for step in steps])
    assert (len(data.examples), ids.shape[1]) == (2000, 2048)
    assert np.mean(ids != 0) == data.real_share(4) >= 0.9  # no chat has the token 0
