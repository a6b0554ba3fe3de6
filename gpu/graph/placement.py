"""Gives a program's temporaries their memory, reusing what is no longer needed."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from gradgate.gpu.graph.program import Program, flatten
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import ALIGNMENT, Buffer, Memory, Tensor, aligned
from gradgate.oracle.spec.arrays import Array

# Reuse makes a later op wait for an earlier one. Small ops are worth running side by side, so
# their buffers "rest" first: they stay unused for this many calls.
SMALL_BYTES = 8 << 20
REST_CALLS = 48
# Large ones get the longest of these rests for which there is room, in a little more memory than
# they need: SPARE_BYTES more, kept between these shares of it.
LARGE_RESTS = (48, 16, 6, 2)
SPARE_BYTES, SPARE_SHARES = 64 << 20, (0.02, 0.125)


class Life(NamedTuple):
    """The first and the last call that touch a temporary."""

    first: int
    last: int


class Placement(NamedTuple):
    offsets: dict[Buffer, int]
    nbytes: int


def place_apart(program: Program) -> None:
    """Give each temporary its own allocation, so that an overrun or a stale read shows."""
    for buffer in _lives(program):
        buffer.memory = program.runtime.allocate(buffer.nbytes)


class Scratch:
    """One allocation for the temporaries of all programs, which never run at the same time.

    With `rest_calls` 0, all temporaries count as large. If bytes are `reserved`, a program gives
    up its rests before it asks for more.
    """

    def __init__(self, runtime: Runtime, rest_calls: int = REST_CALLS, reserved: int = 0) -> None:
        self._runtime, self._rest_calls, self._most = runtime, rest_calls, reserved or math.inf
        self.memory = runtime.allocate(reserved) if reserved else None

    def place(self, program: Program, before_growing: Callable[[], None] = lambda: None) -> None:
        """Place a program. `before_growing` must drop those that hold the old allocation."""
        offsets, nbytes = self._plan(program)
        if self.memory is None or self.memory.nbytes < nbytes:
            self.memory = None
            before_growing()
            self.memory = self._runtime.allocate(max(nbytes, ALIGNMENT))
        for buffer, offset in offsets.items():
            buffer.memory = Memory(self.memory.address + offset, buffer.nbytes, self.memory)

    def bytes_for(self, program: Program) -> int:
        return self._plan(program).nbytes

    def _plan(self, program: Program) -> Placement:
        lives = _lives(program)
        for rest in (self._rest_calls, 0):
            small = {b: life for b, life in lives.items() if rest and b.nbytes <= SMALL_BYTES}
            large = {b: life for b, life in lives.items() if b not in small}
            placement = _packed(large, _in_turns(small, rest), self._most)
            if placement.nbytes <= self._most:
                break
        return placement


def _in_turns(lives: Mapping[Buffer, Life], rest: int) -> Placement:
    """Place temporaries so that equally large ones reuse a slot, `rest` calls after its use."""
    offsets: dict[Buffer, int] = {}
    free: dict[int, deque[int]] = defaultdict(deque)
    ending, end = deque(sorted(lives, key=lambda buffer: lives[buffer].last)), 0
    for buffer, life in lives.items():
        while lives[ending[0]].last + rest < life.first:
            rested = ending.popleft()
            free[rested.nbytes].append(offsets[rested])
        if not free[buffer.nbytes]:
            free[buffer.nbytes].append(end)
            end += aligned(buffer.nbytes)
        offsets[buffer] = free[buffer.nbytes].popleft()
    return Placement(offsets, end)


def _packed(lives: Mapping[Buffer, Life], above: Placement, most: float) -> Placement:
    """Pack temporaries of any sizes, which share bytes unless their lifetimes overlap."""
    if not lives:
        return above
    buffers = sorted(lives, key=lambda buffer: -buffer.nbytes)
    first, last = np.array([lives[buffer] for buffer in buffers]).T
    sizes = np.array([aligned(buffer.nbytes) for buffer in buffers])
    offsets = np.zeros_like(sizes)

    def calls_from(i: int) -> Array:
        """The calls between buffer i's lifetime and each other's; at most 0 if they overlap."""
        return np.maximum(first - last[i], first[i] - last)

    def lowest_gap(size: int, taken: Array) -> int:
        taken = taken[offsets[taken].argsort()]
        tops = np.maximum.accumulate(np.append(above.nbytes, offsets[taken] + sizes[taken]))
        gaps = np.flatnonzero(offsets[taken] - tops[:-1] >= size)
        return int(tops[gaps[0] if gaps.size else -1])

    for i, size in enumerate(sizes):  # as tightly as they go, the largest first
        offsets[i] = lowest_gap(size, np.flatnonzero(calls_from(i)[:i] <= 0))

    needed = (offsets + sizes).max()
    room = min(needed + np.clip(SPARE_BYTES, *(share * needed for share in SPARE_SHARES)), most)
    for i, size in enumerate(sizes):  # then away from those just before and after them
        distances = calls_from(i)
        for rest in LARGE_RESTS:
            near = np.flatnonzero(distances <= rest)
            if (offset := lowest_gap(size, near[near != i])) + size <= room:
                offsets[i] = offset
                break
    placed = dict(zip(buffers, offsets.tolist(), strict=True))
    return Placement(above.offsets | placed, int((offsets + sizes).max()))


def _lives(program: Program) -> dict[Buffer, Life]:
    """Each temporary's lifetime, in order of first use. It also fills each call's `fresh`."""
    last_use: dict[Buffer, int] = {}
    for index, call in enumerate(program.calls):
        call.fresh = []
        for launch in call.launches:
            for tensor, _ in launch.accesses():
                if tensor.buffer.memory is None:
                    if tensor.buffer not in last_use:
                        call.fresh.append(tensor.buffer)
                    last_use[tensor.buffer] = index
        # An op's reference may read an argument that its kernels do without.
        for x in flatten(call.arguments).values():
            if isinstance(x, Tensor) and x.buffer in last_use:
                last_use[x.buffer] = index
    last_use |= {tensor.buffer: len(program.calls) for tensor in program.outputs.values()}
    calls = enumerate(program.calls)
    return {buffer: Life(index, last_use[buffer]) for index, call in calls for buffer in call.fresh}
