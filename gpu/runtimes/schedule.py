"""Finds the dependencies between launches, and spreads independent ones over streams."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from gradgate.gpu.launches import Launch
from gradgate.gpu.tensor import Tensor


class Use(NamedTuple):
    """The launch that last wrote some bytes, if any did, and those that have read them since."""

    writer: tuple[int, ...]
    readers: tuple[int, ...]


class Assignment(NamedTuple):
    """A launch's stream, and the launches on other streams that it must wait for."""

    stream: int
    waits_for: list[int]


def dependencies(launches: Sequence[Launch]) -> list[set[int]]:
    """For each launch, the earlier ones that touch its bytes, where one of the two writes."""
    # From each edge up to the next, all addresses have been used alike.
    edges, uses = [0], [Use((), ())]

    def cut(address: int) -> int:
        place = bisect_left(edges, address)
        if edges[place : place + 1] != [address]:
            edges.insert(place, address)
            uses.insert(place, uses[place - 1])
        return place

    result = []
    for index, launch in enumerate(launches):
        needs: set[int] = set()
        for tensor, written in launch.accesses():
            begin, end = cut(tensor.address), cut(tensor.address + tensor.nbytes)
            for place, (writer, readers) in enumerate(uses[begin:end], begin):
                needs.update(writer + readers if written else writer)
                uses[place] = Use(writer, (*readers, index))
            if written and begin < end:  # whoever comes later need only wait for this launch
                edges[begin + 1 : end], uses[begin:end] = [], [Use((index,), ())]
        result.append(needs - {index})
    return result


def in_stages(launches: Sequence[Launch], awaited: Sequence[Tensor]) -> list[Sequence[Launch]]:
    """Cut the launches into stages. Stage i ends with the last write to `awaited[i]`.

    A stage may be empty. The last one, or the only one, has all that is left.
    """
    ends = [0] * len(awaited[:-1])
    for index, launch in enumerate(launches if ends else ()):
        for tensor in (tensor for tensor, written in launch.accesses() if written):
            for stage, other in enumerate(awaited[:-1]):
                if tensor.overlaps(other):
                    ends[stage] = index + 1
    return [launches[a:b] for a, b in pairwise([0, *accumulate(ends, max), len(launches)])]


def assign_streams(launches: Sequence[Launch], streams: int) -> list[Assignment]:
    """Put each launch on the stream of one that it depends on, or else on the longest idle."""
    tails = [-1] * streams
    plan: list[Assignment] = []
    for index, needs in enumerate(dependencies(launches)):
        followed = needs.intersection(tails)
        stream = tails.index(max(followed) if followed else min(tails))
        latest = {plan[need].stream: need for need in sorted(needs)}
        plan.append(Assignment(stream, [need for other, need in latest.items() if other != stream]))
        tails[stream] = index
    return plan
