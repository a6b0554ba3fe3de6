"""Running programs: once, or again and again as graphs."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from gradgate.gpu.graph.placement import Scratch, place_apart
from gradgate.gpu.graph.program import Program
from gradgate.gpu.runtimes.autotune import trials_in
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.runtimes.schedule import in_stages
from gradgate.gpu.tensor import Tensor
from gradgate.oracle.spec.arrays import Array

# The driver takes device memory for each graph, so fewer are kept when that runs short.
KEPT_PROGRAMS = 128
FEWEST_KEPT = 4
GRAPH_BYTES_PER_LAUNCH = 128 << 10  # well above what was measured

# The gate's hook. It gets a placed program, and runs it op by op.
Inspector = Callable[[Program], None]


def run_once(program: Program, inspector: Inspector | None = None) -> None:
    place_apart(program)
    program.runtime.load(program.variants)
    if inspector:
        inspector(program)
    else:
        for launch in program.launches:
            program.runtime.run(launch)
    program.runtime.synchronize()  # its memory may be freed next


@dataclass
class Recorded:
    program: Program
    integers: Tensor  # all that the host gives it for a run, in one piece
    replays: Sequence[Callable[[], None]] = ()  # one for each stage


class Programs:
    """An LRU cache of programs, each recorded at its first use and then replayed as a graph.

    If `rest_calls` is None, no two temporaries share memory. `reserved` bytes of scratch are for a
    run with few jobs, which are then all kept as long as the device has room for their graphs.
    Such a run allocates nothing to autotune a matmul.
    """

    def __init__(self, runtime: Runtime, rest_calls: int | None, reserved: int = 0) -> None:
        self._runtime = runtime
        self._scratch = None if rest_calls is None else Scratch(runtime, rest_calls, reserved)
        self._is_planned = reserved > 0
        self._recorded: dict[Hashable, Recorded] = {}

    @property
    def last(self) -> Program:
        """The program that ran most recently."""
        return next(reversed(self._recorded.values())).program

    def run(
        self,
        key: Hashable,
        record: Callable[[], Recorded],
        integers: Sequence[Array],
        inspector: Inspector | None,
    ) -> Program:
        """Run the program of this key, recording it if need be. Of stages, only the first runs."""
        recorded = self._recorded.pop(key, None) or self._prepare(record)
        self._recorded[key] = recorded
        self._runtime.upload(recorded.integers, np.concatenate([x.ravel() for x in integers]))
        self.again(inspector)
        return recorded.program

    def again(self, inspector: Inspector | None) -> None:
        """Run the program that ran last, on what its inputs hold now."""
        recorded = next(reversed(self._recorded.values()))
        if inspector:
            inspector(recorded.program)
        else:
            recorded.replays = recorded.replays or self._capture(recorded.program)
            recorded.replays[0]()

    def clear(self) -> None:
        self._forget(keep=0)

    def go_on(self, stage: int) -> None:
        """Run a later stage of the program that ran last."""
        next(reversed(self._recorded.values())).replays[stage]()

    def _capture(self, program: Program) -> list[Callable[[], None]]:
        stages = in_stages(program.launches, program.awaited)
        capture = self._runtime.capture_chain if program.is_chained else self._runtime.capture
        return [capture(stage) if stage else lambda: None for stage in stages]

    def _prepare(self, record: Callable[[], Recorded]) -> Recorded:
        with trials_in(self._scratch.memory if self._scratch else None, only=self._is_planned):
            recorded = record()
        if not self._is_planned:
            self._forget(keep=KEPT_PROGRAMS - 1)
        if self._scratch:
            self._scratch.place(recorded.program, before_growing=self.clear)
        else:
            place_apart(recorded.program)
        if self._runtime.free_bytes() < GRAPH_BYTES_PER_LAUNCH * len(recorded.program.launches):
            self._forget(keep=max(len(self._recorded), FEWEST_KEPT) - 1)
        self._runtime.load(recorded.program.variants)
        return recorded

    def _forget(self, keep: int) -> None:
        """Drop the least recently used programs until `keep` are left."""
        while len(self._recorded) > keep:
            self._runtime.synchronize()
            del self._recorded[next(iter(self._recorded))]
