"""The sizes that a run takes from its examples, and the flags that say which rows are read."""

import json
import re
import signal
import tomllib
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from gradgate import TrainConfig
from gradgate.models import memory
from gradgate.oracle.spec.batch import IGNORED
from gradgate.training.loop import Loop
from gradgate.training.planning.plan import plan_run
from tests.gradgate_.chats import write_rows
from tests.gradgate_.models import RWKV7, edit_json, random_weights
from tests.gradgate_.runs import assert_same_steps, metrics, outcome
from tests.gradgate_.test_binidx import write_binidx
from tests.gradgate_.torch_files import write_pth

END = 258  # of a turn
MODELS = [{"model": "qwen3"}, {"model": "model.pth"}] + [
    {"preset": name} for name in ("rwkvx-tiny", "llama-small", "rwkv7-1.5b", "qwen3-0.6b")
]

pytestmark = pytest.mark.usefixtures("cli", "qwen3", "pth")


def sums(count, *more, name="a.jsonl"):
    rows = [{"question": f"{n}+{n}", "answer": "a" * (1 + n % 40)} for n in range(count)]
    return write_rows(Path(name), *rows, *more)


def reply(length):
    return {"question": "q", "answer": "b" * length}


def planned(model=MODELS[0], settings=None, capacity=None, **flags):
    return plan_run(TrainConfig(**model, data="a.jsonl", **flags, **settings or {}), capacity)


def epoch(plan):
    steps = range(1, plan.settings.steps + 1)
    return [batch for n in steps for batch in plan.data.training.batches_at(n, plan.settings)]


def resolved(folder="run"):
    return tomllib.loads(Path(folder, "run.toml").read_text())


@pytest.fixture
def tune(cli):
    base = "train --backend cpu --model qwen3 --data a.jsonl --out run"
    return lambda flags="": cli(*f"{base} {flags}".split())


def test_a_model_is_not_tuned_on_pythons_manual(cli):
    done = cli("train", "--model", "qwen3", "--out", "run", "--steps", 1, "--seq-len", 8)
    assert (done.status, Path("run").exists()) == (2, False)
    assert done.err == "Error: --model needs --data, the text or the examples to tune it on.\n"
    assert cli("plan", "--model", "qwen3", "--card", 4090).status == 0


@pytest.mark.parametrize("model", MODELS, ids=lambda model: next(iter(model.values())))
def test_small_files_give_enough_steps_with_no_cliff(model):
    steps = {}
    for count in (48, 99, 101, 250, 399, 401, 599, 601, 1000, 1500, 3000):
        sums(count)
        steps[count] = planned(model).settings.steps
    assert steps[48] >= 8
    assert all(min(count / 6, 100) <= found <= 200 for count, found in steps.items()), steps
    assert all(after > 0.6 * before for before, after in pairwise(steps.values())), steps


def test_a_large_file_keeps_full_rows():
    sums(5000)
    plan = planned()
    assert {batch.shape for batch in epoch(plan)} == {(1, 2048)}
    assert plan.data.training.real_share(1) > 0.95


def test_flags_keep_their_meaning():
    sums(48)
    assert planned(pack=True).settings.steps == 1
    assert planned(MODELS[3], pack=True).settings.batch_size == 16
    assert planned(MODELS[3], {"batch_size": 16}).settings.steps == 3
    assert {batch.shape for batch in epoch(planned(pack_len=256))} == {(1, 256)}
    sums(1000)
    assert planned(pack=False).settings.steps == 1000


@pytest.mark.parametrize("count", [12, 300])
def test_the_chosen_sizes_are_saved_and_a_resume_keeps_them(tune, monkeypatch, count):
    sums(count, reply(2100))
    edit_json(Path("qwen3/config.json"), max_position_embeddings=4096)
    write_rows(Path("held.jsonl"), reply(9))
    flags, take = "--steps 3 --eval-data held.jsonl", Loop._take
    tune(f"{flags} --out whole")
    with monkeypatch.context() as patch:
        stop = signal.raise_signal
        patch.setattr(Loop, "_take", lambda *a, **k: stop(signal.SIGTERM) or take(*a, **k))
        assert tune(flags).status == 143
    saved = [resolved().get(key) for key in ("pack", "pack_len", "seq_len", "eval_seq_len")]
    assert saved == ([True, 128, 2128, 2048] if count > 100 else [False, None, 2128, 2048])
    monkeypatch.setattr(memory, "_memory", lambda: 2**30)  # where a new run would cut the reply
    assert "packing was" in tune("--resume --pack --pack-len 64").err
    assert tune("--resume").status == 0
    assert outcome() == outcome("whole")


@pytest.mark.parametrize("model", MODELS[:3], ids=lambda model: next(iter(model.values())))
def test_a_long_reply_is_trained_to_its_end_and_lengthens_only_its_own_batch(model):
    sums(2000)
    before = planned(model)
    sums(2000, reply(5000))
    plan = planned(model)
    batches = sorted(epoch(plan), key=lambda batch: batch.shape)
    assert (plan.data.training.examples.truncated, plan.settings.seq_len) == (0, 5024)
    assert abs(plan.settings.steps - before.settings.steps) <= 1
    assert {batch.shape for batch in batches[:-1]} == {batch.shape for batch in epoch(before)}
    assert {batch.shape for batch in batches} == plan.data.shapes(plan.settings).trained
    assert (batches[-1].targets[0] == ord("b")).sum() == 5000
    assert sum(batch.trained for batch in batches) == plan.data.training.trained


def test_the_kernels_train_rows_that_are_longer_than_the_packed_ones(tune):
    sums(6, reply(150))
    flags = "--pack-len 64 --batch-size 2 --lr 1e-3 --precision strict"
    assert "rows of 64 tokens, or more for 1 longer example" in tune(flags).out
    assert tune(f"{flags} --backend emulated --out kernels").status == 0
    assert_same_steps("kernels", "run", rel=1e-3)


@pytest.mark.parametrize("limit", [1000, 3000])
def test_what_the_model_cannot_see_is_cut_counted_and_given_no_end(limit):
    edit_json(Path("qwen3/config.json"), max_position_embeddings=limit)
    sums(0, reply(5000), {"question": "q" * 4000, "answer": "a"})
    plan = planned()
    examples, (batch,) = plan.data.training.examples, epoch(plan)
    assert (plan.settings.seq_len, examples.truncated, examples.dropped) == (limit, 1, 1)
    assert set(np.unique(batch.targets)) == {IGNORED, ord("b")}


def test_a_texts_rows_are_no_longer_than_the_model_can_see(cli, verse):
    edit_json(Path("qwen3/config.json"), max_position_embeddings=100)
    assert json.loads(cli("eval", verse, "--model", "qwen3", "--json").out)["seq_len"] == 100


@pytest.mark.parametrize(("length", "seq_len", "cut"), [(3000, 3008, 0), (99_000, 8192, 1)])
def test_a_document_lengthens_the_rows_only_so_far(length, seq_len, cut):
    sums(3, {"text": "t" * length})
    plan = planned()
    assert (plan.settings.seq_len, plan.data.training.examples.truncated) == (seq_len, cut)


def test_data_eval_and_held_out_examples_follow_the_data_too(cli, tune):
    sums(2)
    write_rows(Path("long.jsonl"), reply(2100))
    shown = json.loads(cli("data", "long.jsonl", "--model", "qwen3", "--json").out)
    assert shown["input_ids"][shown["trained"][-1]] == END
    tune("--eval-data long.jsonl")
    score = json.loads(cli("eval", "long.jsonl", "--model", "run", "--json").out)
    assert (score["tokens"], score["truncated"], resolved()["seq_len"]) == (2101, 0, 2048)
    assert metrics()[-1]["held_out_loss"] == pytest.approx(score["loss"], rel=1e-6)
    assert "1 truncated at --seq-len 99" in tune("--eval-data long.jsonl --seq-len 99 --out b").out


def test_on_the_cpu_the_memory_limits_the_default(cli, tune, monkeypatch):
    monkeypatch.setattr(memory, "_memory", lambda: 2**30)
    sums(2, reply(30_000))
    write_rows(Path("held.jsonl"), reply(20_000) | {"question": "r"})
    done = tune("--steps 1 --eval-data held.jsonl")
    assert (done.status, done.out.count("1 truncated at --seq-len 2048")) == (0, 2)
    scored = cli("eval", "a.jsonl", "--model", "qwen3", "--backend", "cpu", "--limit", 1)
    assert scored.err == "In a.jsonl, 0 dropped and 1 truncated at --seq-len 2048.\n"


def test_on_a_gpu_the_batch_is_split_before_any_reply_is_cut(cli):
    write_pth(Path("rwkv7.pth"), random_weights(RWKV7))
    sums(8, reply(100_000))

    def plan(*flags):
        common = ("--model", "rwkv7.pth", "--data", "a.jsonl", "--card", 4090, "--json")
        report = json.loads(cli("plan", *common, *flags).out)
        assert report["fits"]
        return report["largest_batch"], report["peak_gib"]

    whole, gib = plan("--recompute")
    assert whole == [4, 100_032]
    assert plan("--memory-limit", gib / 2)[0] == [1, 100_032]
    (rows, length), _ = plan("--memory-limit", gib / 2, "--batch-size", 4)
    assert (rows, 2048 < length < 50_000) == (4, True)


def test_a_tokenizer_that_is_smaller_than_the_ids_is_refused(cli):
    write_binidx(Path("pair"), [[1, 300] * 40])
    flags = ("--preset", "rwkv7-0.1b", "--data", "pair", "--seq-len", 8, "--card", 4090)
    done = cli("plan", *flags)
    assert (done.status, "ids up to 300, but the tokenizer only 256" in done.err) == (2, True)
    assert cli("plan", *flags, "--tokenizer", "world").status == 0
    begun = TrainConfig(preset="rwkv7-0.1b", data="pair", seq_len=8)
    assert plan_run(begun, saved={}).data.training


@pytest.mark.parametrize(
    "model", ["run", "run/step-000001.h5", "run/adapter", "qwen3 --adapter run"]
)
def test_eval_and_data_remember_a_runs_columns(cli, model):
    Path("q.csv").write_text("question,answer,Better\nHi,No,Hello\n")
    Path("standard.csv").write_text("question,answer\nHi,Hey\n")
    flags = "--model qwen3 --data q.csv --lora-rank 2 --out run --columns answer=Better"
    cli("train", *flags.split())

    def tokens(*given):
        return json.loads(cli("eval", "--model", *model.split(), "--json", *given).out)["tokens"]

    assert (tokens("q.csv"), tokens("standard.csv")) == (6, 4)
    assert tokens("q.csv", "--columns", "answer=answer") == 3
    assert "⟦Hello" in cli("data", "q.csv", "--model", "run").out


def test_a_runs_optional_column_may_be_missing(cli, tune):
    write_rows(Path("a.jsonl"), {"question": "Hi", "answer": "Ho", "rules": "Be brief."})
    tune("--columns system=rules")
    assert "Be brief." in cli("data", "a.jsonl", "--model", "run").out
    assert cli("data", sums(1, name="b.jsonl"), "--model", "run").status == 0


def test_a_folders_validation_split_is_held_out_and_its_test_split_unused(cli):
    Path("set").mkdir()
    for split, length in {"train": 1, "validation": 2, "test": 3}.items():
        write_rows(Path(f"set/{split}.jsonl"), reply(length))

    def scored(flags):
        out = cli("train", "--model", "qwen3", "--data", "set", *flags.split()).out
        assert "2 tokens to train on in 1 example" in out
        return re.findall(r"(\d+) tokens to score", out)

    assert scored("--eval-every 1") == scored("--eval-data set") == ["3"]
    assert (scored("--eval-data set/test.jsonl"), scored("--held-out-tokens 0")) == (["4"], [])
    assert json.loads(cli("eval", "set", "--model", "qwen3", "--json").out)["tokens"] == 3


@pytest.mark.parametrize("row", [reply(20), {"text": "t" * 20}], ids=["examples", "stream"])
def test_every_command_skips_bad_rows_on_request(cli, row):
    Path("a.jsonl").write_text(f"{{broken\n{json.dumps(row)}\n[]\n")
    common = "--model model.pth --seq-len 16" if "text" in row else "--model model.pth"
    for command in ("train --steps 1 --out run --data", "plan --card 24 --data", "eval", "data"):
        arguments = f"{command} a.jsonl {common}".split()
        assert "a.jsonl, line 1" in cli(*arguments).err
        done = cli(*arguments, "--skip-bad-rows")
        assert done.status == 0
        assert re.search(r"Skipped 2 bad rows:\n  a.jsonl, line 1.*\n  a.jsonl, line 3", done.err)
    assert resolved()["skip_bad_rows"]
    assert cli("train", "--resume", "--out", "run").status == 0
