"""Detecting the ranks that mpirun or Slurm has started, and starting mpirun."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from importlib.util import find_spec
from typing import NoReturn

from gradgate.oracle.spec.errors import GradgateError

NEEDS_MPI = "Training on several ranks needs MPI: install gradgate's extra mpi."


def launched_ranks(gpus: int | None = None) -> int:
    """How many ranks were started with this process, or 0 if it is none or asks for one GPU."""
    if gpus == 1:
        return 0
    if count := _started_by_mpirun():
        return count if count > 1 or find_spec("mpi4py") else 0
    # Slurm describes its step to a shell too, and to each command of a single task's script.
    count = 0 if "SLURM_PTY_PORT" in os.environ else _number("PMI_SIZE", "SLURM_STEP_NUM_TASKS")
    return count if count > 1 else 0


def launcher_of(ranks: int) -> str:
    """The start of a command that launches this many ranks, by this process's launcher."""
    return f"{'mpirun' if _started_by_mpirun() else 'srun --mpi=pmi2'} -n {ranks}"


def become_mpirun(ranks: int, arguments: Sequence[str]) -> NoReturn:
    """Replace this process by mpirun, so that it gets the signals and gives the exit status."""
    mpirun = shutil.which("mpirun", path=sysconfig.get_path("scripts")) or shutil.which("mpirun")
    if not (mpirun and find_spec("mpi4py")):
        raise GradgateError(NEEDS_MPI)
    if ":" in arguments:
        raise GradgateError("mpirun takes a lone colon for its own; write it as --flag=: instead.")
    # Within a Slurm job, it would otherwise spread the ranks over all of the job's machines.
    here = ["-host", f"localhost:{ranks}", "-n", str(ranks)]
    own = {"PYTHONPATH": os.pathsep.join(sys.path), "HYDRA_LAUNCHER": "fork"}
    # mpirun's reading of stdin would stop a background job, and it needs open outputs.
    nothing, streams = os.open(os.devnull, os.O_RDWR), (None, sys.__stdout__, sys.__stderr__)
    for descriptor in (number for number, stream in enumerate(streams) if stream is None):
        os.set_inheritable(os.dup2(nothing, descriptor), True)
    command = [mpirun, *here, sys.executable, "-P", "-m", "gradgate", *arguments]
    os.execve(mpirun, command, os.environ | own)


def _started_by_mpirun() -> int:
    """How many ranks Open MPI's or MPICH's mpirun has started, or else 0."""
    if "MPI_LOCALNRANKS" in os.environ:  # Slurm sets PMI_SIZE too, but not this
        return _number("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
    return _number("OMPI_COMM_WORLD_SIZE")


def _number(*variables: str) -> int:
    """The number in the first environment variable that holds one, or else 0."""
    texts = (os.environ.get(name, "") for name in variables)
    return next((int(text) for text in texts if text.isdecimal()), 0)
