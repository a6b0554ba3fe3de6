"""Gives a program's temporaries their memory, reusing what is no longer needed."""

from collections import defaultdict, deque
from collections.abc import Callable
from itertools import accumulate

from gpu.program import Program
from gpu.runtimes.base import Runtime
from gpu.tensor import Buffer, Memory, ceil_div

# Reuse makes a later op wait for an earlier one. Small ops are worth running side by side, so
# their buffers rest for a while first.
SMALL_BYTES = 8 << 20
REST_CALLS = 48
ALIGNMENT = 256


def place_apart(program: Program) -> None:
    """Each temporary gets an allocation of its own, so that an overrun or a stale read shows."""
    for buffer in _last_uses(program):
        buffer.memory = program.runtime.allocate(buffer.nbytes)


class Scratch:
    """One allocation for the temporaries of all programs, which never run at the same time."""

    def __init__(self, runtime: Runtime, rest_calls: int = REST_CALLS) -> None:
        self._runtime, self._rest_calls = runtime, rest_calls
        self._whole: Memory | None = None

    def place(self, program: Program, before_growing: Callable[[], None] = lambda: None) -> None:
        """The old allocation lives on in the programs placed in it, so drop them when it grows."""
        slots = self._slots(program)
        sizes = [_padded(slot[0]) for slot in slots]
        if self._whole is None or self._whole.nbytes < sum(sizes):
            self._whole = None
            before_growing()
            self._whole = self._runtime.allocate(max(sum(sizes), ALIGNMENT))
        for slot, offset in zip(slots, accumulate(sizes, initial=0), strict=False):
            memory = Memory(self._whole.address + offset, slot[0].nbytes, self._whole)
            for buffer in slot:
                buffer.memory = memory

    def bytes_for(self, program: Program) -> int:
        return sum(_padded(slot[0]) for slot in self._slots(program))

    def _slots(self, program: Program) -> list[list[Buffer]]:
        """Groups of equally large temporaries that take turns in one piece of memory."""
        last_use = _last_uses(program)
        slots: list[list[Buffer]] = []
        free: dict[int, deque[list[Buffer]]] = defaultdict(deque)
        freed_after: dict[int, list[list[Buffer]]] = defaultdict(list)
        for index, call in enumerate(program.calls):
            for buffer in call.fresh:
                slot = free[buffer.nbytes].popleft() if free[buffer.nbytes] else []
                if not slot:
                    slots.append(slot)
                slot.append(buffer)
                rest = self._rest_calls if buffer.nbytes <= SMALL_BYTES else 0
                freed_after[last_use[buffer] + rest].append(slot)
            for slot in freed_after.pop(index, []):
                free[slot[0].nbytes].append(slot)
        return slots


def _padded(buffer: Buffer) -> int:
    return ALIGNMENT * ceil_div(buffer.nbytes, ALIGNMENT)


def _last_uses(program: Program) -> dict[Buffer, int]:
    """Each temporary's last call. Its first call notes it as `fresh`."""
    last_use: dict[Buffer, int] = {}
    for index, call in enumerate(program.calls):
        call.fresh = []
        for launch in call.launches:
            for tensor, _ in launch.accesses():
                if tensor.buffer.memory is None:
                    if tensor.buffer not in last_use:
                        call.fresh.append(tensor.buffer)
                    last_use[tensor.buffer] = index
    return last_use | {tensor.buffer: len(program.calls) for tensor in program.outputs.values()}
