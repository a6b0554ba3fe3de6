"""What a run saves, and what it never does: the best, divergence, the clock, and a full folder."""

import errno
import math
import os
import resource
import shutil
import signal
import sys
import time
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from gradgate.formats.native.checkpoint import read_progress, read_trained
from gradgate.formats.native.run_folder import checkpoints_in
from gradgate.oracle.engine import OracleEngine
from gradgate.oracle.spec.engine import StepReport
from gradgate.oracle.spec.errors import GradgateError
from gradgate.training import loop
from gradgate.training.batches.corpus import Corpus
from gradgate.training.settings import Settings
from tests.gradgate_.runs import files, metrics, outcome

TINY = "--preset llama-tiny --held-out-tokens 9 --warmup-steps 0"


@pytest.fixture
def run(train):
    return lambda flags: train(*f"{TINY} {flags}".split())


@pytest.fixture
def held_out_losses(monkeypatch):
    """Sets the losses that the evaluations find, in turn."""

    def script(*losses):
        left = iter(losses)
        monkeypatch.setattr(loop, "mean_loss", lambda found: next(left) if [*found] else None)

    return script


@pytest.fixture
def steps(monkeypatch):
    """`before[n]` is called at the engine's nth step, and may return the step's report."""
    before, calls, step = {}, count(1), OracleEngine.step

    def scripted(*arguments, **options):
        return before.get(next(calls), lambda: None)() or step(*arguments, **options)

    monkeypatch.setattr(OracleEngine, "step", scripted)
    return before


def not_finite():
    return StepReport(math.nan, math.nan, applied=False)


def saved(folder="run"):
    return [read_progress(path).step for path in checkpoints_in(Path(folder))]


def refuse(number):
    def refused(*_):
        raise OSError(number, os.strerror(number))

    return refused


def test_the_best_is_of_all_evaluations_and_displaces_no_other(run, held_out_losses):
    held_out_losses(9, 8, 7, 6, 4.62, 5, 6, 7.47)
    done = run("--steps 8 --eval-every 1 --save-every 2 --keep 3")
    assert read_progress(Path("run/best.h5")).held_out_loss == 4.62
    assert saved() == [4, 5, 6, 8]
    assert "not the last but run/step-000005.h5, with held-out loss 4.6200." in done.out


@pytest.mark.parametrize("has_links", [True, False])
def test_the_best_outlives_a_resume(run, held_out_losses, steps, monkeypatch, has_links):
    if not has_links:
        monkeypatch.setattr(Path, "symlink_to", refuse(errno.EPERM))
    held_out_losses(5, 6, 7, 8, 4, 9)
    steps[3] = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        run("--steps 6 --eval-every 1 --save-every 2 --keep 9")
    assert read_progress(Path("run/best.h5")).step == 1
    assert run("--steps 6 --resume").status == 0
    assert (saved(), Path("run/best.h5").is_symlink()) == ([2, 4, 5, 6], has_links)
    assert files()["best.h5"] == files()["step-000005.h5"]


def test_a_diverged_run_stops_and_keeps_its_last_good_checkpoint(run, cli, monkeypatch, verse):
    rate = Settings.lr_at
    monkeypatch.setattr(Settings, "lr_at", lambda s, n: 1e30 if n == 4 else rate(s, n))
    done = run("--steps 50 --save-every 1 --keep 1 --held-out-tokens 0")
    assert (done.status, saved()) == (2, [3])
    assert done.err.endswith(
        "Error: The run has diverged at step 7: the loss or gradient was not finite in 3 steps in "
        "a row. The last good checkpoint is run/step-000003.h5; give it as --model, with a lower "
        "--lr.\n"
    )
    assert [row["applied"] for row in metrics()] == [True] * 4 + [False] * 3
    assert cli("eval", verse, "--model", "run", "--backend", "cpu").status == 0


@pytest.mark.parametrize("flags", ["--steps 50", "--steps 2", "--steps 9 --save-every 1"])
def test_a_run_that_diverges_before_a_good_checkpoint_leaves_nothing_to_export(
    train, cli, qwen3, flags
):
    done = train("--model", qwen3, "--lora-rank", 2, "--lr", 1e30, *flags.split())
    assert (done.status, saved(), Path("run/adapter").exists()) == (2, [], False)
    assert done.err.endswith("There is no good checkpoint; start again with a lower --lr.\n")
    assert cli("export", "--model", "run", "--out", "merged").status == 2


def test_weights_that_give_no_finite_loss_are_withdrawn_with_their_adapter(train, qwen3, steps):
    flags = ("--model", qwen3, "--lora-rank", 2, "--steps", 9, "--save-every", 2, "--keep", 1)
    steps.update(dict.fromkeys((5, 6, 7), not_finite))
    assert "The last good checkpoint is run/step-000002.h5" in train(*flags).err
    assert Path("run/step-000004.h5.diverged").exists()
    steps[10] = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        train(*flags, "--out", "early")
    assert outcome()[0] == outcome("early")[0]


@pytest.mark.parametrize("held_out", [0, 9])
def test_a_last_update_that_breaks_the_weights_is_not_saved(run, steps, monkeypatch, held_out):
    steps[4] = lambda: monkeypatch.setattr(OracleEngine, "loss", lambda *_: math.inf)
    done = run(f"--steps 4 --save-every 2 --keep 1 --held-out-tokens {held_out}")
    assert (done.status, saved()) == (2, [2])
    assert "step 4: its new loss is not finite. The last good checkpoint is run/step-0" in done.err


@pytest.mark.parametrize(("failing", "status", "kept"), [((4, 5, 6), 2, [2]), ((4,), 143, [2, 5])])
def test_a_signal_waits_until_it_is_known_whether_the_run_has_diverged(
    run, steps, failing, status, kept
):
    steps.update(dict.fromkeys(failing, not_finite))
    steps[4] = lambda: signal.raise_signal(signal.SIGTERM) or not_finite()
    assert (run("--steps 9 --save-every 2").status, saved()) == (status, kept)


def test_bad_batches_are_no_divergence_even_at_the_end(run, steps):
    steps.update(dict.fromkeys((2, 3, 5, 6), not_finite))
    done = run("--steps 6 --save-every 2 --keep 9")
    assert (done.status, saved()) == (0, [4, 6])
    assert done.err.endswith("4 of 6 steps were skipped and changed nothing; try a lower --lr.\n")
    first, last = (read_trained(path)[0] for path in checkpoints_in(Path("run")))
    assert all((first[name] == last[name]).all() for name in first)


def test_steps_without_targets_are_no_divergence(run, monkeypatch):
    batches_at = Corpus.batches_at

    def masked(corpus, step, settings):
        (batch,) = batches_at(corpus, step, settings)
        return [replace(batch, targets=batch.targets * 0 - 100) if step > 1 else batch]

    monkeypatch.setattr(Corpus, "batches_at", masked)
    assert (run("--steps 6").status, saved()) == (0, [6])


def test_the_clock_saves_and_changes_no_bit_metric_or_file(run, monkeypatch, steps):
    run("--steps 9 --save-every 4 --out whole")
    now, seen = [0], []
    clock = SimpleNamespace(monotonic=lambda: now[0], perf_counter=time.perf_counter)
    monkeypatch.setattr(loop, "time", clock)

    def take_six_minutes():
        seen.append(saved()[-1:] if Path("run").exists() else [])
        now[0] += 6 * 60

    steps.update(dict.fromkeys(range(10, 19), take_six_minutes))
    run("--steps 9 --save-every 4")
    assert seen == [[], [], [], [3], [4], [4], [4], [7], [8]]
    assert outcome() == outcome("whole")
    assert files().keys() == files("whole").keys()


@pytest.mark.parametrize("number", [errno.EPIPE, errno.EIO, errno.ENOSPC])
def test_a_run_goes_on_without_its_output(run, steps, monkeypatch, number):
    steps[2] = lambda: monkeypatch.setattr(stdout, "write", refuse(number))
    stdout = sys.stdout
    done = run("--steps 5 --log-every 1")
    assert (done.status, saved()) == (0, [5])
    assert done.err == f"Going on without stdout: {os.strerror(number)}.\n"


def test_a_run_goes_on_without_tensorboard(run, monkeypatch):
    pytest.importorskip("tensorboardX")
    writer = "tensorboardX.event_file_writer.EventsWriter.write_event"
    monkeypatch.setattr(writer, refuse(errno.EIO))
    done = run("--steps 3 --tensorboard")
    assert (done.status, saved(), done.err.count("\n")) == (0, [3], 1)


@pytest.mark.parametrize(
    "failing",
    [
        "gradgate.training.saving.curve.Curve.refresh",
        "gradgate.training.loop.append_metrics",
        "gradgate.training.batches.corpus.locate",
    ],
)
def test_an_error_between_steps_saves_first(run, steps, monkeypatch, failing):
    def fail(*_):
        raise GradgateError("It failed.")

    steps[3] = lambda: monkeypatch.setattr(failing, fail)
    assert (run("--steps 9").err, saved()) == ("Error: It failed.\n", [3])


@pytest.fixture
def checkpoint_size(run):
    run("--steps 1 --out sample")
    return Path("sample/step-000001.h5").stat().st_size


def assert_refused_at_once(done, cause):
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert cause in done.err
    assert not Path("run").exists()
    assert not list(Path().glob(".*"))


def test_a_disk_must_hold_the_checkpoints_that_will_coexist(run, checkpoint_size, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=4.5 * checkpoint_size))
    assert_refused_at_once(run("--steps 9 --save-every 1"), "cannot hold 5 checkpoints of")
    assert run("--steps 9 --save-every 1 --keep 2").status == 0
    assert run("--steps 9 --out few").status == 0


def test_a_resume_counts_the_checkpoints_that_it_has(run, checkpoint_size, steps, monkeypatch):
    steps[5] = lambda: signal.raise_signal(signal.SIGTERM)
    run("--steps 9 --save-every 1")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0.9 * checkpoint_size))
    assert "cannot hold a checkpoint of" in run("--steps 9 --resume").err
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1.2 * checkpoint_size))
    assert run("--steps 9 --resume").status == 0


def test_a_limit_on_a_files_size_is_found_at_once(run, checkpoint_size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (checkpoint_size - 1, before[1]))
        assert_refused_at_once(run(""), "File too large")
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(1.1 * checkpoint_size), before[1]))
        assert run("").status == 0
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_so_are_a_quota_a_read_only_disk_and_a_long_name(run, monkeypatch):
    assert_refused_at_once(run(f"--out run/{'x' * 300}/a"), "File name too long")
    monkeypatch.setattr(os, "posix_fallocate", refuse(errno.EDQUOT), raising=False)
    assert_refused_at_once(run(""), "quota exceeded")
    monkeypatch.setattr(os, "mkdir", refuse(errno.EROFS))
    assert_refused_at_once(run(""), "Read-only file system")


def test_runs_that_start_in_one_second_get_a_folder_each(cli, verse, steps, monkeypatch):
    flags = ("train", "--backend", "cpu", "--data", verse, "--steps", 1, "--seq-len", 8)
    monkeypatch.setattr(time, "strftime", lambda *_: "noon")
    inner = []
    steps[1] = lambda: inner.append(cli(*flags, "--seed", 1).status)
    assert (cli(*flags).status, inner, cli(*flags).status) == (0, [0], 0)
    assert [saved(f"runs/{name}") for name in ("noon", "noon-2", "noon-3")] == [[1]] * 3


def test_a_default_folder_is_not_left_by_a_run_that_never_began(cli):
    assert cli("train", "--data", "nowhere.txt").status == 2
    assert not list(Path().iterdir())
