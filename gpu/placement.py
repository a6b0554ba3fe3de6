"""Gives a program's temporaries their memory, reusing what is no longer needed."""

from collections import defaultdict, deque
from weakref import WeakSet

from gpu.program import Program
from gpu.runtimes.base import Runtime
from gpu.tensor import Buffer, Memory

# Reuse makes a later op wait for an earlier one. Small ops are worth running side by side, so
# their buffers rest for a while first.
SMALL_BYTES = 8 << 20
REST_CALLS = 48


class Scratch:
    """Memory for temporaries. Programs never run at the same time, so they all share it.

    If `rest_calls` is None, no two temporaries of a program share memory.
    """

    def __init__(self, runtime: Runtime, rest_calls: int | None = REST_CALLS) -> None:
        self._runtime = runtime
        self._rest_calls = rest_calls
        self._allocations: WeakSet[Memory] = WeakSet()  # freed with the last program that uses them

    def place(self, program: Program) -> None:
        last_use = self._last_uses(program)
        free: dict[int, deque[Memory]] = defaultdict(deque)
        for memory in self._allocations:
            free[memory.nbytes].append(memory)

        freed_after: dict[int, list[Memory]] = defaultdict(list)
        for index, call in enumerate(program.calls):
            for buffer in call.fresh:
                fitting = free[buffer.nbytes]
                buffer.memory = fitting.popleft() if fitting else self._allocate(buffer.nbytes)
                if self._rest_calls is not None:
                    rest = self._rest_calls if buffer.nbytes <= SMALL_BYTES else 0
                    freed_after[last_use[buffer] + rest].append(buffer.memory)
            for memory in freed_after.pop(index, []):
                free[memory.nbytes].append(memory)

    def _allocate(self, nbytes: int) -> Memory:
        memory = self._runtime.allocate(nbytes)
        self._allocations.add(memory)
        return memory

    @staticmethod
    def _last_uses(program: Program) -> dict[Buffer, int]:
        """Each temporary's last call. Its first call notes it as `fresh`."""
        last_use: dict[Buffer, int] = {}
        for index, call in enumerate(program.calls):
            for launch in call.launches:
                for tensor, _ in launch.accesses():
                    if tensor.buffer.memory is None:
                        if tensor.buffer not in last_use:
                            call.fresh.append(tensor.buffer)
                        last_use[tensor.buffer] = index
        return last_use | {tensor.buffer: len(program.calls) for tensor in program.outputs.values()}
