"""A rank that dies, fails or is asked to stop, and jobs that are started wrongly."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gradgate.distributed.launch import launched_ranks
from gradgate.formats.native.checkpoint import newest_intact, read_progress
from gradgate.formats.native.run_folder import checkpoints_in
from tests.gradgate_.runs import metrics, wait_for_more_steps
from tests.ranks.jobs import ENVIRONMENT, finish, start, train, training

PROMPT_S = 30
TINY = "--preset llama-tiny --backend cpu --batch-size 1 --seq-len 8 --data verse.txt --out run"
ENDLESS = f"{TINY} --steps 1000000 --log-every 1 --held-out-tokens 0"
TELL_PID = "open(f'{RANK}.pid', 'w').write(str(os.getpid()))"

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cli", "verse")]


def pids():
    return [int(path.read_text()) for path in sorted(Path().glob("*.pid"))]


def is_running(pid):
    """Nothing may be there to reap an orphan."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def until(process, words):
    assert any(words in line for line in process.stdout), process.stderr.read()


def on_rank_1(method, action, call=1):
    """Code by which its engine does something more, at the `call`-th use of a method."""
    return f"""
from gradgate.oracle.engine import OracleEngine as R
real, calls = R.{method}, []
def method(self, *arguments):
    calls.append(1)
    result = real(self, *arguments)
    if RANK == 1 and len(calls) == {call}: {action}
    return result
R.{method} = method
"""


@pytest.mark.parametrize("victim", [0, 2])
def test_killing_a_rank_ends_the_job_and_leaves_a_whole_checkpoint(victim):
    job = start(3, TELL_PID + training(f"{ENDLESS} --save-every 2"))
    until(job, "saved run/step-000004.h5")
    os.kill(pids()[victim], signal.SIGKILL)
    assert finish(job, PROMPT_S).returncode
    assert not any(map(is_running, pids()))
    saved = checkpoints_in(Path("run"))
    assert newest_intact(saved, moments=True) == saved[-1]
    assert read_progress(saved[-1]).step >= 4


def test_a_rank_that_fails_inside_a_save_says_why_and_the_save_before_stays():
    full = on_rank_1("read", "raise OSError(5, 'Input/output error')", call=80)
    result = finish(start(2, full + training(f"{ENDLESS} --save-every 2")), 2 * PROMPT_S)
    assert (result.returncode, result.stderr) == (
        2,
        f"Error: Rank 1 on {os.uname().nodename}: Input/output error.\n",
    )
    assert len(metrics("run")) == 4
    assert newest_intact(checkpoints_in(Path("run")), moments=True).name == "step-000002.h5"
    assert len(checkpoints_in(Path("run"))) == 1


def test_a_bug_on_one_rank_ends_the_job_with_its_traceback():
    result = finish(start(2, on_rank_1("_accumulate", "1 / 0") + training(ENDLESS)), 2 * PROMPT_S)
    assert result.returncode == 1
    assert "Traceback" in result.stderr
    assert "Error: Rank 1 on" in result.stderr.splitlines()[-1]


def test_a_gradient_that_is_not_finite_on_one_rank_is_skipped_by_all():
    spoil = on_rank_1("_accumulate", "[*result[1].values()][-1][0] = float('nan')", call=3)
    check = """
import zlib
from gradgate.distributed.worker import Worker
step, seen = Worker.step, []
def watched(self, *arguments):
    report = step(self, *arguments)
    seen.append(zlib.crc32(b''.join(x.tobytes() for x in self.engine.weights().values())))
    assert len(set(self.ranks.exchange((seen[-1], report.applied)))) == 1
    assert len(set(seen)) == len(seen) - (len(seen) >= 3)
    return report
Worker.step = watched
watched.__module__, watched.__qualname__ = step.__module__, step.__qualname__
"""
    result = train(2, f"{TINY} --steps 4", patch=spoil + check)
    assert [step["applied"] for step in metrics("run")] == [True, True, False, True]
    assert result.stderr.count("Step 3 was skipped") == 1


def test_a_run_that_diverges_ends_all_ranks_and_names_its_last_good_checkpoint():
    spoil = on_rank_1(
        "_accumulate", "[*result[1].values()][-1][0] = float('nan'); calls.pop()", call=4
    )
    result = finish(start(2, spoil + training(f"{ENDLESS} --save-every 2 --keep 1")), 2 * PROMPT_S)
    assert (result.returncode, len(metrics("run"))) == (2, 6)
    assert "The last good checkpoint is run/step-000002.h5;" in result.stderr
    assert checkpoints_in(Path("run")) == [Path("run/step-000002.h5")]


def test_with_gpus_a_run_outlives_its_terminal():
    command = [sys.executable, "-m", "gradgate", "train", *ENDLESS.split(), "--gpus", "2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    job = subprocess.Popen(command, env=os.environ | ENVIRONMENT, start_new_session=True, **pipes)
    try:
        until(job, "step       2/")
        job.stdout.close()
        job.stderr.close()
        wait_for_more_steps(job)
        os.killpg(job.pid, signal.SIGHUP)
        wait_for_more_steps(job)
        job.terminate()
        assert job.wait(2 * PROMPT_S) == 143
    finally:
        job.kill()
    assert read_progress(*checkpoints_in(Path("run"))).step == len(metrics("run"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_mpirun_or_to_any_rank_stops_all_with_a_save(number):
    job = start(2, TELL_PID + training(f"{ENDLESS} --save-every 1000000"))
    until(job, "step       2/")
    os.kill(job.pid if number == signal.SIGINT else pids()[1], number)
    result = finish(job, PROMPT_S)
    assert result.returncode == 128 + number
    assert "To go on: mpirun -n 2 gradgate train --resume --out run" in result.stdout
    assert read_progress(*checkpoints_in(Path("run"))).step == len(metrics("run"))


def test_ctrl_c_saves_although_it_has_ended_whatever_reads_the_output():
    """The second step is held until the signal has come, so no line is under way."""
    hold = """
import time
def hold():
    open('held', 'w').close()
    while not signal.getsignal(signal.SIGINT).__self__.signal: time.sleep(0.01)
"""
    job = start(2, hold + on_rank_1("_accumulate", "hold()", call=2) + training(ENDLESS))
    until(job, "step       1/")
    while not Path("held").exists():
        assert job.poll() is None
        time.sleep(0.01)
    job.stdout.close()
    job.stderr.close()
    os.kill(job.pid, signal.SIGINT)
    job.wait(PROMPT_S)
    assert read_progress(*checkpoints_in(Path("run"))).step == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("'--data', 'none.txt'", "none.txt"),
        ("'--seed', str(RANK)", "The ranks differ in their flags"),
        ("'--gpus', '3'", "--gpus is 3, but 2 ranks were started."),
    ],
)
def test_a_mistake_is_one_line(flags, message):
    result = finish(start(2, f"sys.exit(main(['train', '--backend', 'cpu', {flags}]))"))
    (line,) = result.stderr.splitlines()
    assert (result.returncode, line[:6], message in line) == (2, "Error:", True)
    assert not Path("runs").exists()


def test_gpus_starts_the_ranks_and_only_the_first_opens_a_file_of_the_run(tmp_path, qwen3):
    Path("sitecustomize.py").write_text(
        "import os, sys\n"
        "def watch(event, arguments):\n"
        "    if event == 'open' and str(arguments[0]).endswith(('.txt', '.safetensors', '.h5')):\n"
        f"        assert {str(tmp_path)!r} not in os.path.abspath(arguments[0])\n"
        "if os.environ.get('PMI_RANK') == '1':\n"
        "    os.mkdir('watched'); sys.addaudithook(watch)\n"
    )
    flags = "--backend cpu --model qwen3 --data verse.txt --steps 2 --seq-len 8 --out run --gpus 2"
    path = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ENVIRONMENT['PYTHONPATH']}"}
    command = [sys.executable, "-m", "gradgate", "train", *flags.split(), "--lora-rank", "2"]
    result = subprocess.run(command, env=os.environ | path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "Ranks  2 on this machine" in result.stdout
    assert Path("watched").exists()
    assert "\ngpus = 2\n" in Path("run/run.toml").read_text()


def test_processes_that_mpi_does_not_connect_are_refused():
    """As under an srun that gives MPI no way to find the others."""
    command = [sys.executable, "-m", "gradgate", "train", *TINY.split()]
    env = os.environ | ENVIRONMENT | {"SLURM_STEP_NUM_TASKS": "4"}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.startswith("Error: 4 processes were started, but MPI connects 1;")


@pytest.mark.parametrize(
    ("variables", "has_mpi", "ranks"),
    [
        ({}, True, 0),
        ({"PMI_SIZE": "1", "MPI_LOCALNRANKS": "1"}, True, 1),
        ({"PMI_SIZE": "1", "MPI_LOCALNRANKS": "1"}, False, 0),
        ({"PMI_SIZE": "1", "SLURM_STEP_NUM_TASKS": "1"}, True, 0),
        ({"PMI_SIZE": "2", "SLURM_PTY_PORT": "1"}, True, 0),
        ({"PMI_SIZE": "2", "SLURM_PTY_PORT": "1", "MPI_LOCALNRANKS": "2"}, True, 2),
        ({"PMI_SIZE": "8", "SLURM_STEP_NUM_TASKS": "2"}, False, 8),
        ({"OMPI_COMM_WORLD_SIZE": "4"}, True, 4),
        ({"SLURM_STEP_NUM_TASKS": "1"}, True, 0),
        ({"SLURM_STEP_NUM_TASKS": "8", "SLURM_PTY_PORT": "1"}, True, 0),
        ({"PMI_SIZE": "many"}, True, 0),
    ],
)
def test_what_counts_as_launched(monkeypatch, variables, has_mpi, ranks):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr("gradgate.distributed.launch.find_spec", lambda name: has_mpi)
    assert launched_ranks() == ranks


def test_without_the_extra_the_remedy_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    remedy = "Error: Training on several ranks needs MPI: install gradgate's extra mpi.\n"
    assert cli("train", "--gpus", 2).err == remedy
    monkeypatch.setenv("PMI_SIZE", "2")
    assert cli("train").err == remedy


def test_a_colon_does_not_reach_mpirun(cli):
    assert "lone colon" in cli("train", "--gpus", 2, "--out", ":").err
