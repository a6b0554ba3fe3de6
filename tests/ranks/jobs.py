"""Real ranks under mpirun. A job may run several commands, since starting takes longest."""

import os
import shutil
import subprocess
import sys
import sysconfig
from functools import lru_cache
from pathlib import Path

import numpy as np

from gradgate.formats.native.checkpoint import read_trained
from gradgate.formats.native.run_folder import checkpoints_in
from scripts.kill_and_resume import ROOT
from tests.gradgate_.runs import untimed

MPIRUN = shutil.which("mpirun", path=sysconfig.get_path("scripts")) or "mpirun"
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
    "OPENBLAS_NUM_THREADS": "1",
    # The ranks may outnumber the cores, so one that waits sleeps: in MPICH, and by the prelude.
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1",
    "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT": "16",
}
# A shell has its background jobs ignore Ctrl-C, and so would a child of such a test run.
PRELUDE = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
import gradgate.training.saving.curve; gradgate.training.saving.curve.draw = id
from gradgate.oracle.spec.group import Group; Group.smallest_bucket = 1
import gradgate.distributed.ranks as waits; waits.ALERT_S, waits.DOZE_S = 0, 0.001
from gradgate.cli import main
RANK = int(os.environ["PMI_RANK"])
"""


def start(ranks, code):
    as_under_gpus = ["sh", "-c", 'trap "" PIPE; exec "$@"', "sh"]  # Python ignores that signal
    return subprocess.Popen(
        [*as_under_gpus, MPIRUN, "-n", str(ranks), sys.executable, "-c", PRELUDE + code],
        env=os.environ | ENVIRONMENT,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, seconds=600):
    try:
        out, err = process.communicate(timeout=seconds)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def training(*commands):
    """Code that runs `gradgate train` with each of these flags."""
    return "".join(f"\nif s := main(['train', *{c.split()!r}]): sys.exit(s)" for c in commands)


def train(ranks, *commands, patch=""):
    result = finish(start(ranks, patch + training(*commands)))
    assert result.returncode == 0, result.stderr + result.stdout
    return result


@lru_cache(maxsize=4)
def _trained(checkpoint):
    """Its updates, and its weights and moments. Many runs are compared with the same one."""
    weights, state = read_trained(checkpoint)
    return state.updates, [
        dict(tensors) for tensors in (weights, state.moments["m"], state.moments["v"])
    ]


def worst_difference(run, expected):
    """Of every step's metrics, and the last weights and moments, each relative to its largest."""
    pairs = []
    for got, wanted in zip(untimed(run), untimed(expected), strict=True):
        assert got.keys() == wanted.keys()
        pairs += [(float(got[key]), float(x)) for key, x in wanted.items() if got[key] != x]
    (updates, saved), (wanted_updates, wanted) = (
        _trained(checkpoints_in(Path(folder).absolute())[-1]) for folder in (run, expected)
    )
    assert (list(saved[0]), updates) == (list(wanted[0]), wanted_updates)
    for got, tensors in zip(saved, wanted, strict=True):
        pairs += [(got[name], x) for name, x in tensors.items()]
    return np.max([np.abs(a - b).max() / (np.abs(b).max() or 1e-300) for a, b in pairs])
