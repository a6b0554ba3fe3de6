"""Which launches must wait for which. All others may run side by side."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gpu.launches import Launch


class Access(NamedTuple):
    begin: int
    end: int
    launch: int


class Slot(NamedTuple):
    """A launch's stream, and the launches on other streams that it must wait for."""

    stream: int
    waits_for: list[int]


def dependencies(launches: Sequence[Launch]) -> list[set[int]]:
    """For each launch, the earlier ones that touch its bytes, where one of the two writes."""
    reads: dict[object, list[Access]] = defaultdict(list)
    writes: dict[object, list[Access]] = defaultdict(list)
    result = []
    for index, launch in enumerate(launches):
        needs = set()
        for tensor, written in launch.accesses():
            memory, begin, end = tensor.buffer.memory, tensor.offset, tensor.offset + tensor.nbytes
            earlier = writes[memory] + reads[memory] if written else writes[memory]
            needs |= {x.launch for x in earlier if x.begin < end and begin < x.end}
            if written:  # whoever comes later need only wait for this launch
                for log in (reads, writes):
                    log[memory] = [x for x in log[memory] if x.begin < begin or end < x.end]
            (writes if written else reads)[memory].append(Access(begin, end, index))
        result.append(needs - {index})
    return result


def assign_streams(launches: Sequence[Launch], streams: int) -> list[Slot]:
    """A launch follows one that it needs anyway, or else takes the stream idle for longest."""
    tails = [-1] * streams
    slots: list[Slot] = []
    for index, needs in enumerate(dependencies(launches)):
        followed = needs.intersection(tails)
        stream = tails.index(max(followed) if followed else min(tails))
        latest = {slots[need].stream: need for need in sorted(needs)}
        slots.append(Slot(stream, [need for other, need in latest.items() if other != stream]))
        tails[stream] = index
    return slots
