"""Runs a peer in processes of its own, so that it shares neither memory nor libraries with us.

A process gets one workload and prints one line of JSON. Before that it prints `READY` and waits
for its input to close. So several can import and compile at once, and still be timed one by one.
Its spec gains `peer`, and `alone`, which says that no other process holds memory on the GPU.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Timer
from typing import Any

from gradgate.parity.bench.peer_table import PEERS

Job = tuple[str, str]  # the names of a peer and of a workload
Spec = dict[str, Any]
Answer = dict[str, Any]

WARM_UPS = 3  # steps before each timing, gradgate's and a peer's alike

TIMEOUT_S = 1800  # compiling and autotuning with empty caches take many minutes
AT_ONCE = 6  # processes, each of which holds its weights on the GPU while it waits
READY = {"ready": True}
OUT_OF_MEMORY = {"error": "It ran out of GPU memory."}


def run_peers(specs: Mapping[Job, Spec], verbose: bool = False) -> Iterator[tuple[Job, Answer]]:
    """Yield each key of `specs` with {"ms": ..., "gib": ..., "versions": ...} or {"error": ...}.

    With `verbose`, the peers' messages are shown.
    """
    jobs = list(specs)
    for start in range(0, len(jobs), AT_ONCE):
        together, crowded_out = {job: specs[job] for job in jobs[start : start + AT_ONCE]}, []
        for job, answer in _in_turns(together, verbose):
            if answer == OUT_OF_MEMORY and len(together) > 1:
                crowded_out.append(job)
            else:
                yield job, answer
        for job in crowded_out:
            yield from _in_turns({job: specs[job]}, verbose)


def _in_turns(specs: dict[Job, Spec], verbose: bool) -> Iterator[tuple[Job, Answer]]:
    with ExitStack() as stack:
        started = {
            job: stack.enter_context(_start(job[0], spec | {"alone": len(specs) == 1}, verbose))
            for job, spec in specs.items()
        }
        first = {key: process.listen() for key, process in started.items()}
        for key, process in started.items():
            yield key, process.proceed() if first[key] == READY else first[key]


class _Process:
    def __init__(self, child: subprocess.Popen[bytes], log: Path) -> None:
        self._child, self._log = child, log

    def proceed(self) -> Answer:
        assert self._child.stdin
        self._child.stdin.close()
        return self.listen()

    def listen(self) -> Answer:
        """Read the next answer. Unless it is `READY`, wait until the process has ended."""
        child, late = self._child, Event()
        assert child.stdout

        def give_up() -> None:
            late.set()
            child.kill()

        timer = Timer(TIMEOUT_S, give_up)
        timer.start()
        try:
            answer = next((json.loads(x) for x in child.stdout if x.startswith(b'{"')), None)
            if answer != READY:
                child.wait()
        finally:
            timer.cancel()
        if answer:
            return answer
        if late.is_set():
            return {"error": f"It gave no answer within {TIMEOUT_S} s."}
        last_line = self._log.read_text("utf-8", "replace").strip().rpartition("\n")[2]
        return {"error": f"It ended with status {child.returncode}: {last_line or 'no answer'}"}


@contextmanager
def _start(peer: str, spec: Spec, verbose: bool) -> Iterator[_Process]:
    """Start a peer in a temporary working directory, which is deleted with any caches in it."""
    with (
        TemporaryDirectory(prefix="gradgate-peer-", ignore_cleanup_errors=True) as folder,
        (log := Path(folder, "stderr")).open("wb") as stderr,
        subprocess.Popen(
            [sys.executable, "-m", PEERS[peer].module, json.dumps(spec | {"peer": peer})],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": _import_path()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if verbose else stderr,
        ) as child,
    ):
        try:
            yield _Process(child, log)
        finally:
            child.kill()


def _import_path() -> str:
    """Return the caller's PYTHONPATH and the folder that holds `gradgate`, as absolute paths."""
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    folders = [*map(Path, given), Path(__file__).parents[3]]
    return os.pathsep.join(str(folder.absolute()) for folder in folders)
