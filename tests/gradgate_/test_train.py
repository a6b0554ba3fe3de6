import math
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import gradgate
from gradgate.formats.native.checkpoint import read_checkpoint, read_trained
from gradgate.models import read_source
from gradgate.oracle.engine import OracleEngine
from tests.gradgate_.models import RWKV7, VERSE, random_weights, write_tokenizer
from tests.gradgate_.runs import assert_same_steps, files, metrics
from tests.gradgate_.torch_files import write_pth


def test_a_run_learns_its_text_and_recites_it(train, cli):
    done = train("--steps", 40, "--eval-every", 15, "--save-every", 30, "--log-every", 20)
    rows = metrics()
    assert (done.status, done.err) == (0, "")
    assert [row["step"] for row in rows] == list(range(1, 41))
    assert " ".join(rows[0]) == "step loss lr grad_norm tokens tokens_per_s applied"
    assert (rows[0]["tokens"], rows[0]["lr"]) == (32, pytest.approx(6e-5))
    assert rows[0]["loss"] == pytest.approx(math.log(256), abs=0.5)
    assert [row["step"] for row in rows if "held_out_loss" in row] == [15, 30, 40]
    assert rows[-1]["held_out_loss"] < 0.4
    assert f"step 40/40  held-out loss {rows[-1]['held_out_loss']:.4f}\n" in done.out
    assert [line[:7] for line in done.out.splitlines() if "tokens/s" in line] == [
        "step  1",
        "step 20",
        "step 40",
    ]
    assert sorted(path.name for path in Path("run").glob("step-*")) == [
        "step-000030.h5",
        "step-000040.h5",
    ]

    flags = ("--prompt", "the cat", "--tokens", 11, "--temperature", 0, "--backend", "cpu")
    assert cli("generate", "--model", "run", *flags).out == "the cat sat on the\n"


def test_the_held_out_loss_is_the_saved_models_on_the_tail(train):
    train("--held-out-tokens", 41)  # rows of 16 and 16 targets, then a batch with only 8
    model, tail = gradgate.load("run", backend="cpu"), list(VERSE[-41:].encode())
    rows = [tail[0:17], tail[16:33], tail[32:]]
    total = sum(model.loss_and_grads([r[:-1]], [r[1:]]).loss * (len(r) - 1) for r in rows)
    assert metrics()[-1]["held_out_loss"] == pytest.approx(total / 40, rel=1e-5)


def test_the_seed_decides_everything(train):
    for out, seed in (("a", 1), ("b", 1), ("c", 2)):
        train("--out", out, "--seed", seed)
    np.testing.assert_equal(read_source("a").weights, read_source("b").weights)
    assert metrics("a")[0]["loss"] != metrics("c")[0]["loss"]


def test_accumulation_equals_one_large_batch(train):
    train("--precision", "strict", "--out", "a", "--batch-size", 4)
    train("--precision", "strict", "--out", "b", "--accumulation-steps", 2)
    assert_same_steps("b", "a", rel=1e-8)


def test_epochs_set_the_steps(cli, verse):
    sizes = ("--seq-len", 100, "--batch-size", 4, "--held-out-tokens", 0)  # 13 rows an epoch
    cli("train", "--backend", "cpu", "--data", verse, "--out", "run", "--epochs", 1.5, *sizes)
    assert len(metrics()) == 5
    assert "held_out_loss" not in metrics()[-1]


def test_it_needs_neither_data_nor_a_folder(cli):
    done = cli("train", "--backend", "cpu", "--steps", 1, "--held-out-tokens", 100)
    (folder,) = Path("runs").iterdir()
    assert done.status == 0
    assert metrics(folder)[0]["tokens"] == 512


def test_fine_tuning_moves_what_is_used_and_keeps_what_is_not(train, tmp_path):
    before = random_weights(RWKV7) | {"blocks.0.att.v0": np.ones((1, 1, 64), np.float32)}
    train("--model", write_pth(tmp_path / "a.pth", before), "--lr", 0.01)
    after = read_source("run").weights
    assert [name for name in before if np.array_equal(before[name], after[name])] == [
        "blocks.0.att.v0"
    ]
    assert read_trained(Path("run/step-000002.h5"))[1].updates == 2


def test_a_checkpoint_carries_its_tokenizer_and_attention(train, cli, tmp_path):
    words = ["?", "the", "cat", "sat", "on", "mat"]
    path = write_tokenizer(tmp_path / "tokenizer.json", words)
    train("--tokenizer", path, "--chunk", 4, "--top-k", 1)
    definition = path.read_text()
    path.unlink()

    train("--model", "run", "--out", "again")
    saved = read_checkpoint(Path("again/step-000002.h5"))
    assert saved.tokenizer == definition
    assert (saved.config.vocab_size, saved.config.chunk, saved.config.top_k) == (6, 4, 1)
    out = cli("generate", "--model", "again", "--prompt", "the", "--tokens", 5, "--backend", "cpu")
    assert [word in words for word in out.out.split()] == [True] * 6


def test_a_step_that_is_not_finite_is_skipped_and_reported(train, tmp_path):
    weights = random_weights(RWKV7)
    weights["blocks.0.ffn.key.weight"] *= 1e30
    done = train("--model", write_pth(tmp_path / "a.pth", weights))
    assert [(row["loss"], row["applied"]) for row in metrics()] == [(None, False)] * 2
    assert done.err.splitlines() == [
        "Step 1 was skipped: its loss or gradient is not finite.",
        "Step 2 was skipped: its loss or gradient is not finite.",
        "Error: The run has diverged at step 2: the loss or gradient was not finite in 2 steps in "
        "a row. There is no checkpoint, and no step has worked; check the model's weights.",
    ]
    assert (done.status, list(Path("run").glob("*.h5"))) == (2, [])


def test_steps_use_l2wrap(train, monkeypatch):
    seen, step = [], OracleEngine.step
    monkeypatch.setattr(
        OracleEngine, "step", lambda *args, **rest: seen.append(args[3]) or step(*args, **rest)
    )
    train()
    assert seen == [True, True]


def test_a_terminal_gets_a_bar_and_paths_stay_text(train, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    done = train("--out", "[bold]run:smile:")
    assert "━" in done.out
    assert "tokens/s" in done.out
    assert "saved [bold]run:smile:/step-000002.h5" in done.out


def test_on_a_gpu_the_gate_comes_first(train, fake_gpu):
    assert train("--backend", "cuda", "--accumulation-steps", 3).status == 0
    assert fake_gpu.log == [("gate", (2, 16), 3), ("engine", "cuda", "fast")]


@pytest.mark.parametrize(("flags", "layers"), [([], 1), (["--recompute"], 3)])
def test_the_gate_and_the_engine_recompute_what_was_planned(train, fake_gpu, flags, layers):
    assert train("--backend", "cuda", *flags).status == 0
    assert fake_gpu.recomputes == [layers, layers]


@pytest.mark.parametrize("flags", [[], ["--deterministic"]])
def test_a_deterministic_run_times_no_algorithms(train, fake_gpu, flags):
    assert train("--backend", "cuda", *flags).status == 0
    assert fake_gpu.tunes == [not flags]


def test_on_a_gpu_the_runs_own_peak_is_told_apart_from_the_gates(train, fake_gpu, monkeypatch):
    runtime, step = SimpleNamespace(name="cuda", device="", allocated_bytes=0), OracleEngine.step

    def allocating(*args, **kwargs):
        runtime.peak_bytes = max(runtime.peak_bytes, 3 << 29)
        return step(*args, **kwargs)

    runtime.peak_bytes, runtime.sharers = 2 << 30, 1
    monkeypatch.setattr(sys.modules["gradgate.gpu.runtimes"], "open_runtime", lambda *_: runtime)
    monkeypatch.setattr(OracleEngine, "step", allocating)
    out = train("--backend", "cuda").out
    assert "The checks before training took 2.000 GiB at most.\n" in out
    assert out.endswith("Peak   1.500 GiB allocated on the GPU\n")


def test_a_failed_gate_stops_the_run(train, fake_gpu):
    fake_gpu.passes = False
    done = train("--backend", "auto")
    assert (done.status, done.err) == (2, "Error: The gate failed.\n")
    assert fake_gpu.log == [("gate", (2, 16), 1)]
    assert not Path("run").exists()


def test_another_run_is_never_overwritten(train):
    train()
    before = files()
    assert train("--seed", 1).err.startswith("Error: run already holds a run; add --resume")
    assert files() == before


def test_running_out_of_memory_is_one_sentence(train, monkeypatch):
    def step(*args, **kwargs):
        raise MemoryError

    monkeypatch.setattr(OracleEngine, "step", step)
    done = train()
    assert done.status == 2
    assert done.err.startswith("Error: This machine ran out of memory")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data nowhere.txt", "Cannot read nowhere.txt: No such file or directory."),
        ("--out verse.txt/run", "Cannot use verse.txt/run as the run's folder: Not a directory."),
        ("--tokenizer verse.txt", "verse.txt is not a valid tokenizer.json"),
        ("--model model.pth --tokenizer big.json", "300 tokens, but the model's vocabulary only"),
        ("--model model.pth --preset rwkvx-tiny", "either --preset or --model"),
        ("--preset huge", "--preset must be one of rwkvx-tiny,"),
        ("--model llama-tiny", "llama-tiny is a preset, so give it as --preset"),
        ("--data verse.txt more.txt", "(more.txt); give each file its own --data"),
        ("--epochs 1", "either --steps or --epochs"),
        ("--seq-len 5000", "too few for --seq-len 5000"),
        ("--held-out-tokens 9999", "0 tokens to train on after holding out 1,380"),
        ("--steps 0", "--steps must be a whole number of at least 1, not 0."),
        ("--seed -1", "--seed must be a whole number of at least 0"),
        ("--lr nan", "--lr must be a finite number"),
        ("--batch-size 99999999999", "the limit is 2^31 - 1"),
        ("--batch-size many", "Invalid value for '--batch-size'"),
        ("--top-k -1", "--top-k must be a whole number of at least 0"),
        ("--backend tpu", "'tpu' is not one of"),
        ("--stpes 3", "No such option"),
    ],
)
def test_bad_input_is_one_line_and_leaves_nothing(train, pth, tmp_path, flags, cause):
    write_tokenizer(tmp_path / "big.json", map(str, range(300)))
    done = train("--out", "deep/run", *flags.split())
    assert done.status == 2
    assert cause in done.err
    assert done.err.count("\n") == 1
    assert not Path("deep").exists()
