"""A run that is stopped and resumed ends with the bytes of one that was not."""

import json
import os
import shutil
import signal
import weakref
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

from gradgate.formats.native.checkpoint import read_trained
from gradgate.gpu.runtimes.base import Runtime
from gradgate.models import read_source
from gradgate.oracle.spec.errors import GradgateError
from gradgate.training.loop import Loop
from tests.gradgate_.chats import write_rows
from tests.gradgate_.exports import logits, random_adapter
from tests.gradgate_.models import QWEN3, RWKV7, VERSE, random_weights, write_model
from tests.gradgate_.runs import files, metrics, outcome
from tests.gradgate_.torch_files import write_pth

ROWS = [{"question": f"{n}+{n}", "answer": "a" * (n + 1)} for n in range(10)]
LORA = "--model qwen3 --data chats.jsonl --lora-rank 2 --steps 6 --save-every 2 --no-pack"
TEXT = "--model qwen3 --data verse.txt --steps 6 --save-every 2 --seq-len 8 --held-out-tokens 9"
SLOW = pytest.mark.slow


class Killed(BaseException):
    pass


@pytest.fixture
def run(cli, qwen3, verse, monkeypatch, capsys):
    """Trains into `run`. The step `at` begins with a signal, or ends the run if there is none."""
    write_rows(Path("chats.jsonl"), *ROWS)
    take = Loop._take

    def train(flags, at=None, signal=None):
        def interrupted(trainer, step, evaluates):
            if step == at:
                if not signal:
                    raise Killed
                os.kill(os.getpid(), signal)
            return take(trainer, step, evaluates)

        monkeypatch.setattr(Loop, "_take", interrupted)
        try:
            return cli("train", "--backend", "cpu", "--out", "run", *flags.split())
        except Killed:
            return capsys.readouterr()
        finally:
            monkeypatch.setattr(Loop, "_take", take)

    return train


def truncate(path):
    os.truncate(path, Path(path).stat().st_size // 2)


@pytest.mark.parametrize(
    "flags",
    [
        "--model qwen3 --precision strict",
        "--model qwen3 --lora-rank 2",
        pytest.param("--model small --quantize nf4 --lora-rank 2 --backend emulated", marks=SLOW),
        pytest.param("--model small --backend emulated", marks=SLOW),
        pytest.param("--model model.pth --lora-rank 2", marks=SLOW),
    ],
)
def test_a_stop_in_the_second_of_three_epochs_changes_no_order_rate_or_bit(run, pth, flags):
    write_model(Path("small"), replace(QWEN3, layers=1))
    flags += " --data chats.jsonl --no-pack --epochs 3 --batch-size 4 --seq-len 48"
    flags += " --warmup-steps 2 --lr 1e-2"
    assert run(f"{flags} --out whole").status == 0
    stopped = run(flags, at=5, signal=signal.SIGTERM)
    assert (stopped.status, len(metrics())) == (143, 5)
    assert stopped.out.endswith("after step 5. To go on: gradgate train --resume --out run\n")
    resumed = run(f"{flags} --resume")
    assert (resumed.status, resumed.err, len(metrics())) == (0, "", 9)
    assert "Resuming from run/step-000005.h5, at step 6.\n" in resumed.out
    assert outcome() == outcome("whole")


@pytest.mark.parametrize(
    "flags", ["--train-only state", "--segment 16", "--add-attention 1 --train-only attention"]
)
def test_so_do_the_other_ways_to_tune_rwkv(run, flags):
    write_pth(Path("rwkv7.pth"), random_weights(RWKV7))
    flags += " --model rwkv7.pth --data verse.txt --steps 2 --batch-size 1 --seq-len 24"
    run(f"{flags} --out whole")
    run(flags, at=1, signal=signal.SIGTERM)
    assert run("--resume").status == 0
    assert outcome() == outcome("whole")


def test_the_folder_alone_resumes_from_anywhere_and_once_finished_says_so(run, cli, monkeypatch):
    run(f"{LORA} --out whole")
    run(LORA, at=4)
    Path("elsewhere").mkdir()
    Path("run").rename("elsewhere/moved")
    monkeypatch.chdir("elsewhere")
    assert cli("train", "--resume", "--out", "moved").status == 0
    assert outcome("moved") == outcome("../whole")

    finished = files("moved")
    shutil.rmtree("moved/adapter")
    shutil.copy("../whole/step-000002.h5", "moved/step-000001.h5")  # as if not yet removed
    again = cli("train", "--resume", "--out", "moved")
    assert again.status == 0
    assert again.out.startswith("The run in moved has already finished, at step 6.\n")
    assert files("moved") == finished


@pytest.mark.parametrize("step", [1, 2])
def test_a_run_without_a_folder_or_a_checkpoint_starts_again(run, step):
    run(f"{TEXT} --out whole")
    run(f"{TEXT} --resume", at=step)
    assert Path("run").exists() == (step > 1)
    assert "has no checkpoint yet, so the run starts from step 1." in run(f"{TEXT} --resume").out
    assert outcome() == outcome("whole")


def test_a_folder_without_a_run_is_not_taken_for_the_default_one(cli):
    assert "typo has no run.toml to resume from" in cli("train", "--resume", "--out", "typo").err
    assert "--resume needs --out" in cli("train", "--resume").err
    assert not list(Path().iterdir())


def test_partial_files_and_a_torn_line_are_cleared(run):
    run(f"{LORA} --out whole")
    run(LORA, at=4)
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    for name in ("step-000004.h5", "adapter/adapter_config.json", "export.gguf"):
        Path(f"run/{name}.123.partial").touch()
    assert run("--resume").err == ""
    assert outcome() == outcome("whole")
    assert files().keys() - files("whole").keys() == {"export.gguf.123.partial"}


def test_lost_lines_of_saved_steps_are_marked(run):
    run(LORA, at=5)
    lines = Path("run/metrics.jsonl").read_bytes().splitlines(keepends=True)
    Path("run/metrics.jsonl").write_bytes(lines[0] + b"\0\xff\n" + lines[2] + lines[3][:20])
    assert "lost the lines of 2 of 4 steps" in run("--resume").err
    assert [row["step"] for row in metrics()] == [1, 2, 3, 4, 5, 6]
    assert [row["step"] for row in metrics() if row["loss"] is None] == [2, 4]


def flip_a_bit_of(tensors):
    def flip(path):
        raw = bytearray(Path(path).read_bytes())
        smallest = min(tensors(*read_trained(Path(path))).values(), key=lambda x: x.size)
        raw[raw.index(smallest.tobytes())] ^= 1
        Path(path).write_bytes(raw)

    return flip


@pytest.mark.parametrize(
    ("flags", "spoil"),
    [
        (TEXT, truncate),
        (LORA, flip_a_bit_of(lambda weights, _: weights)),
        pytest.param(f"{LORA} --backend emulated", truncate, marks=SLOW),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_older_one(run, flags, spoil):
    run(flags)
    whole, older = outcome(), dict(read_trained(Path("run/step-000004.h5"))[0])
    spoil("run/step-000006.h5")
    message = "run/step-000006.h5 is truncated or damaged, so step-000004.h5 takes its place."
    with pytest.warns(UserWarning, match=message):
        loaded = read_source("run").weights
    assert all((loaded[name] == weight).all() for name, weight in older.items())
    assert run(f"{flags} --resume").err == f"Warning: {message}\n"
    assert outcome() == whole
    assert Path("run/step-000006.h5.damaged").exists()


def test_damaged_moments_matter_only_to_resuming_and_nothing_sound_is_refused(run):
    run(TEXT, at=5)
    flip_a_bit_of(lambda _, state: state.moments["v"])("run/step-000004.h5")
    assert read_source("run").base.endswith("step-000004.h5")
    truncate("run/step-000002.h5")
    before = files()
    assert run("--resume").err == "Error: Every checkpoint in run is truncated or damaged.\n"
    assert files() == before


@pytest.mark.parametrize(
    ("attribute", "value", "cause"),
    [("format_version", 3, "upgrade it"), ("identity", "{}", "give it to a new run as --model")],
)
def test_a_checkpoint_of_another_version_is_not_taken_for_damaged(run, attribute, value, cause):
    run(TEXT, at=5)
    with h5py.File("run/step-000004.h5", "a") as file:
        file.attrs[attribute] = value
    before = files()
    assert cause in run("--resume").err
    assert files() == before


@pytest.mark.slow
@pytest.mark.parametrize("at", [2, 4])
def test_each_change_is_named_and_refused(run, at):
    run(f"{TEXT} --lora-rank 2", at=at)
    Path("edited.txt").write_text(VERSE.replace("cat", "hat", 1))
    write_model(Path("other"), weights={n: w + 1 for n, w in random_weights(QWEN3).items()})
    before = files()
    for flags, cause in {
        "--data edited.txt": "the digest of the training tokens differs",
        "--eval-data edited.txt": "training tokens was 1371 and is 1380",
        "--batch-size 2": "batch_size was 1 and is 2",
        "--seq-len 9": "seq_len was 8 and is 9",
        "--accumulation-steps 2": "accumulation_steps was 1 and is 2",
        "--steps 5": "steps was 6 and is 5",
        "--schedule linear": 'schedule was "cosine" and is "linear"',
        "--final-lr 0": "final_lr was null and is 0.0",
        "--betas 0.8,0.9": "betas was [0.9, 0.999] and is [0.8, 0.9]",
        "--max-grad-norm 0": "max_grad_norm was 1.0 and is 0.0",
        "--lr 1": "lr was 0.0002 and is 1.0",
        "--seed 1": "seed was 0 and is 1",
        "--precision strict": 'precision was "fast" and is "strict"',
        "--lora-alpha 3": "model lora alpha was 32",
        "--quantize nf4": 'model quantize was null and is "nf4"',
        "--model other": "the digest of the base differs",
        "--tokenizer bytes": "the digest of the tokenizer differs",
    }.items():
        done = run(f"--resume {flags}")
        assert (done.status, done.err.count("\n")) == (2, 1)
        offers = "data" in flags and at > 2  # the weights of a checkpoint
        start = "The run in run was trained on other" if offers else "This is not the run in run: "
        assert done.err.startswith(f"Error: {start}")
        assert cause in done.err
    assert files() == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "gone"),
    [
        ("--model qwen3", "qwen3"),
        ("--model rwkv7.pth --add-attention 1 --train-only attention", "rwkv7.pth"),
        ("--model qwen3 --quantize nf4 --adapter start", "start"),
    ],
)
def test_what_it_started_from_may_be_gone(run, flags, gone):
    write_pth(Path("rwkv7.pth"), random_weights(RWKV7))
    random_adapter(Path("start"), QWEN3, "qwen3")
    flags += " --data chats.jsonl --steps 4 --batch-size 1 --seq-len 80 --save-every 1 --keep 1"
    run(f"{flags} --out whole")
    run(flags, at=2)
    Path(gone).rename("elsewhere")
    assert "seed was 0 and is 1" in run("--resume --seed 1").err
    assert f"{gone} is gone, but the checkpoint has all" in run("--resume", at=3).out
    assert run("--resume").status == 0
    assert outcome() == outcome("whole")
    assert files()["run.toml"] == files("whole")["run.toml"]


def test_but_not_an_adapters_base(run):
    run(LORA, at=3)
    Path("qwen3").rename("moved")
    assert "qwen3 does not exist" in run("--resume").err
    with pytest.raises(GradgateError, match=r"give that model with run/step-000002\.h5 as its"):
        read_source("run")


@pytest.mark.slow
def test_a_run_keeps_to_the_checkpoint_that_it_started_from(run):
    run(f"{TEXT} --keep 1 --out first", at=3)
    run(f"{TEXT} --model first --out whole")
    assert run(f"{TEXT} --model first", at=3).err == ""
    run("--resume --out first")
    assert run("--resume").status == 0
    assert outcome() == outcome("whole")


@pytest.mark.parametrize(
    ("first", "start"),
    [
        (TEXT, "--model first"),
        (TEXT, "--model first/best.h5 --lora-rank 2"),
        (LORA, "--adapter first"),
        (LORA, "--model first/adapter"),
    ],
)
def test_the_run_that_it_started_from_may_go_on_or_be_replaced(run, first, start):
    run(f"{first} --out first", at=3)
    run(f"{TEXT} {start} --out whole")
    run(f"{TEXT} {start}", at=3)
    run("--resume --out first")
    assert run(f"{TEXT} {start} --resume", at=5).err == ""
    shutil.rmtree("first")
    run(f"{first} --out first --lr 0.1")
    assert "seed was 0 and is 1" in run("--resume --seed 1").err
    assert "has changed, but the checkpoint has all" in run("--resume").out
    assert outcome()[1] == outcome("whole")[1]
    assert np.array_equal(logits("run", [1, 2]), logits("whole", [1, 2]))


def test_another_starting_adapter_is_refused(run):
    for seed in (1, 2):
        run(f"{LORA} --steps 1 --seed {seed} --out start{seed}")
    run(f"{LORA} --adapter start1", at=3)
    assert "digest of the starting weights differs" in run("--resume --adapter start2").err


@pytest.mark.slow
def test_what_changes_no_bit_may_change_and_is_remembered(run):
    run(f"{LORA} --backend emulated --out whole")
    run(f"{LORA} --backend emulated", at=3)
    Path("qwen3").rename("base")
    Path("chats.jsonl").rename("rows.jsonl")
    moved = "--model base --data rows.jsonl --log-every 1 --save-every 1 --keep 1"
    run(f"--resume --backend emulated {moved} --memory-limit 1 --recompute", at=5)
    assert run("--resume --backend emulated").err == ""
    weights = "adapter/adapter_model.safetensors"
    assert (files()[weights], outcome()[1]) == (files("whole")[weights], outcome("whole")[1])
    assert read_source("run").base == str(Path("base").resolve())
    assert [path.name for path in Path("run").glob("*.h5")] == ["step-000006.h5"]


def test_another_back_end_goes_on_with_a_warning(run):
    run(LORA, at=3)
    done = run("--resume --backend emulated")
    assert (done.status, len(metrics())) == (0, 6)
    assert done.err.startswith("Warning: The run was on cpu and goes on on emulated")


def test_the_newest_and_the_best_are_kept_across_a_resume(run, monkeypatch):
    losses = iter([3, 1, float("nan"), 2, 1, 4])
    monkeypatch.setattr("gradgate.training.loop.mean_loss", lambda *_: next(losses))
    run(f"{TEXT} --save-every 1 --keep 2", at=5)
    done = run("--resume")
    assert sorted(path.name for path in Path("run").glob("step-*")) == [
        f"step-00000{step}.h5" for step in (2, 5, 6)
    ]
    assert Path("run/best.h5").readlink() == Path("step-000002.h5")
    assert "not the last but run/step-000002.h5, with held-out loss 1.0000." in done.out


def test_the_link_never_points_to_a_best_that_was_renamed(run, monkeypatch):
    def loss(*_):
        if Path("run/step-000002.h5").exists():
            Path("run/step-000002.h5").rename("run/mine.h5")
        return next(losses)

    losses = iter([9, 1, 9, 3, 9, 2])
    monkeypatch.setattr("gradgate.training.loop.mean_loss", loss)
    run(TEXT)
    assert Path("run/best.h5").readlink() == Path("step-000006.h5")


def test_a_full_disk_loses_nothing_that_was_saved(run, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    run(f"{LORA} --keep 1 --out whole")
    run(f"{LORA} --keep 1", at=3)
    saved = outcome()[0]
    with monkeypatch.context() as patch:
        patch.setattr("gradgate.formats.native.checkpoint.write_arrays", full)
        done = run("--resume")
    assert done.err == "Error: Cannot write run/step-000004.h5: No space left on device.\n"
    assert outcome()[0] == saved
    assert run("--resume").status == 0
    assert outcome() == outcome("whole")


def test_the_metrics_the_checkpoint_and_its_name_reach_the_disk_before_any_removal(
    run, monkeypatch
):
    synced = []

    def fsync(descriptor):
        name = Path(f"/proc/self/fd/{descriptor}").resolve().name
        synced.append((name.split(".")[0], Path("run/step-000002.h5").exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    run(f"{TEXT} --keep 1 --held-out-tokens 0", at=6)
    assert synced[-3:] == [("metrics", True), ("step-000004", True), ("run", True)]
    assert not Path("run/step-000002.h5").exists()


def test_a_save_holds_one_tensor_of_a_device_at_a_time(run, monkeypatch):
    download, held, most = Runtime.download, [], []

    def counted(runtime, tensor):
        most.append(sum(ref() is not None for ref in held))
        held.append(weakref.ref(array := download(runtime, tensor)))
        return array

    monkeypatch.setattr(Runtime, "download", counted)
    monkeypatch.setattr("gradgate.training.loop.Audits", lambda *_: None)  # which hold samples
    run(f"{TEXT} --steps 1 --backend emulated")
    assert len(held) > 3 * len(random_weights(QWEN3))
    assert max(most) <= 1


@pytest.mark.parametrize("name", ["metrics.jsonl", "run.toml", "loss.png", "base.h5"])
def test_resume_overwrites_nothing_of_a_strangers(run, name):
    Path("run").mkdir()
    Path("run", name).write_text("seed = 1")
    assert f"A run would overwrite run/{name}" in run(f"{TEXT} --resume").err
    assert files() == {name: b"seed = 1"}


def test_of_two_new_runs_in_one_folder_the_later_one_ends(run, monkeypatch):
    start = Loop.__init__

    def overtaken(*arguments):
        monkeypatch.setattr(Loop, "__init__", start)
        run(f"{TEXT} --seed 1")
        start(*arguments)

    monkeypatch.setattr(Loop, "__init__", overtaken)
    assert "run already holds a run" in run(f"{TEXT} --resume").err
    assert (json.loads(files()["identity.json"])["seed"], len(metrics())) == (1, 6)


def test_a_run_that_began_on_another_base_goes_on_without_being_asked(run):
    random_adapter(Path("start"), QWEN3, "/gone/other")
    run(f"{LORA.replace('--lora-rank 2', '--adapter start')} --allow-other-base", at=3)
    config = Path("run/run.toml")  # as a version without that flag wrote it
    config.write_text(config.read_text().replace("allow_other_base = true\n", ""))
    assert run("--resume").status == 0
