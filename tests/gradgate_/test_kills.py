"""Real processes under real signals."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gradgate.formats.native.run_folder import checkpoints_in
from scripts.kill_and_resume import ROOT, Run, comparisons, kill_and_resume
from tests.gradgate_.runs import metrics, wait_for_more_steps

pytestmark = pytest.mark.slow

ENDLESS = "--preset llama-tiny --steps 1000000 --save-every 1000000 --batch-size 1 --seq-len 8"
ENDLESS += " --held-out-tokens 0"
# A shell has its background jobs ignore Ctrl-C, and so would a child of such a test run.
MAIN = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    "signal.signal(signal.SIGHUP, signal.SIG_DFL); {}\n"
    "from gradgate.cli import main; import gradgate.training.saving.curve as c; c.draw = id\n"
    "sys.exit(main())"
)


@pytest.fixture(autouse=True)
def compiled_once(monkeypatch, tmp_path_factory):
    """Where Python keeps no bytecode, compiling it would be most of each process's time."""
    if sys.dont_write_bytecode:
        monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))


@pytest.fixture
def start(cli, verse):
    """A run that has shown its first step, and would not end by itself."""
    processes = []

    def started(patch=""):
        flags = [*ENDLESS.split(), "--backend", "cpu", "--data", verse, "--out", "run"]
        process = subprocess.Popen(
            [sys.executable, "-c", MAIN.format(patch), "train", *flags, "--log-every", "1"],
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        processes.append(process)
        next(line for line in process.stdout if line.startswith("step"))
        return process

    yield started
    for process in processes:
        with process:
            process.kill()


def saved_step():
    (path,) = checkpoints_in(Path("run"))
    return int(re.search(r"\d+", path.name)[0])


def test_a_run_killed_20_times_ends_with_the_bits_of_an_unbroken_one(
    qwen3, verse, tmp_path, capsys
):
    sizes = "--backend cpu --steps 48 --save-every 4 --seq-len 16 --lora-rank 2 --lora-targets v"
    flags = [*sizes.split(), "--model", str(qwen3), "--data", str(verse)]
    assert kill_and_resume(flags, tmp_path, kills=20, seed=0)
    report = capsys.readouterr().out
    assert report.count(", killed ") == 20
    assert "inside the save" in report
    for name in ("step-000048.h5", "adapter/adapter_model.safetensors", "metrics.jsonl"):
        assert f"same: {name}" in report

    runs = [Run(flags, tmp_path / name) for name in ("killed", "unbroken")]
    for name in ("step-000044.h5", "adapter/adapter_model.safetensors"):
        with (runs[0].folder / name).open("ab") as file:
            file.write(b"\0")
    lines = runs[0].folder / "metrics.jsonl"
    lines.write_text(lines.read_text().replace('"step": 7,', '"step": 6,'))
    assert sum(not same for _, same in comparisons(*runs)) == 3


def test_ctrl_c_saves_first_and_until_then_the_folder_is_locked(start, cli):
    process = start()
    assert cli("train", "--resume", "--out", "run").err == (
        "Error: Another process is training in run.\n"
    )
    process.send_signal(signal.SIGINT)
    out, err = process.communicate()
    assert (process.returncode, saved_step()) == (130, len(metrics()))
    assert f"Stopped and saved after step {saved_step()}." in out
    assert err == "Saving after this step. A second signal ends the run at once.\n"


def test_a_signal_that_comes_twice_and_closes_the_output_still_saves(start):
    """As from `timeout`, and with the output piped to a program that the signal ends."""
    twice = "signal.raise_signal(signal.SIGTERM)"
    process = start(
        "import gradgate.training.callbacks as p; say = p.say\n"
        "def broken(line):\n"
        f"    if ' 3/' in line: {twice}; {twice}; raise BrokenPipeError(32, 'Broken pipe')\n"
        "    say(line)\n"
        "p.say = broken"
    )
    process.communicate()
    assert saved_step() == len(metrics()) == 3


def test_a_lost_terminal_saves_however_often_it_is_signalled(start):
    process = start(
        "import time, gradgate.training.saving.saves as s; write = s.Saves.write\n"
        "def slowly(*arguments):\n"
        "    time.sleep(0.2); signal.raise_signal(signal.SIGHUP); return write(*arguments)\n"
        "s.Saves.write = slowly"
    )
    process.stdout.close()
    process.stderr.close()
    process.send_signal(signal.SIGHUP)
    assert (process.wait(), saved_step()) == (129, len(metrics()))


def test_a_run_under_nohup_outlives_its_terminal_and_its_reader(start):
    process = start("signal.signal(signal.SIGHUP, signal.SIG_IGN)")
    process.stdout.close()
    process.send_signal(signal.SIGHUP)
    assert process.stderr.readline() == "Going on without stdout: Broken pipe.\n"
    wait_for_more_steps(process)
    process.terminate()
    assert (process.wait(), saved_step()) == (143, len(metrics()))


def test_a_second_signal_ends_the_run_at_once(start):
    process = start(
        "import time, gradgate.training.saving.saves as s\n"
        "s.Saves.write = lambda *_: time.sleep(60)"
    )
    process.terminate()
    assert process.stderr.readline().startswith("Saving after this step.")
    time.sleep(0.2)
    process.terminate()
    process.communicate()
    assert (process.returncode, checkpoints_in(Path("run"))) == (-signal.SIGTERM, [])
